"""`python -m compiler`: the commands that need no server."""

import sys

from tuneyard.commands import main

sys.exit(main())
