import sys

from benchmarks.cli import main
from validation.output import use_utf8

if __name__ == "__main__":
    use_utf8()
    sys.exit(main())
