import sys

from apps.epsilon.cli import main

sys.exit(main())
