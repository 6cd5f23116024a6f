"""`python -m shmreplay`."""

import sys

from shmreplay.cli import main

if __name__ == "__main__":
    sys.exit(main())
