import sys

from apps.ccsd.cli import main
from apps.common.text import use_utf8

use_utf8()
sys.exit(main())
