"""Runs the command line as `python -m AttentionGrid`."""

import sys

from AttentionGrid.cli import main

if __name__ == "__main__":
    sys.exit(main())
