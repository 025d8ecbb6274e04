"""`python -m tuneyard`: the `tuneyard` command."""

import sys

from tuneyard.cli import main

sys.exit(main())
