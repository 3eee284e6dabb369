"""Run the command line as ``python -m skyscat``."""

import sys

from skyscat.cli import main

sys.exit(main())
