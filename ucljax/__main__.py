"""`python -m ucljax`."""

import sys

from ucljax.cli.main import main

sys.exit(main())
