import sys

from apps.ccsd.cli import main

sys.exit(main())
