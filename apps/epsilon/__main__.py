import sys

from apps.common.text import use_utf8
from apps.epsilon.cli import main

use_utf8()
sys.exit(main())
