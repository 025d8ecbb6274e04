#!/usr/bin/env python3
"""Django's management commands, with Tuneyard's own: up, serve, worker, token and submit."""

import sys

from webapp.manage import manage

if __name__ == "__main__":
    sys.exit(manage(sys.argv))
