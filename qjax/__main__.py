"""`python -m qjax` is the `qjax` command."""

import sys

from qjax._cli import main

if __name__ == "__main__":
    sys.exit(main())
