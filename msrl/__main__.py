"""`python -m msrl`."""

import sys

from msrl.cli import main

if __name__ == "__main__":
    sys.exit(main())
