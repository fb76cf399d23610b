"""`attentiongrid check`: every kernel that this machine can run, against float64."""

from .command import add_arguments as add_arguments
from .command import run as run
