"""Runs the commands that need Django."""

import argparse
import os
import sys


def manage(argv: list[str]) -> int:
    """Run a management command. `--data` works with all of them, and has to be applied before the settings load."""
    early = argparse.ArgumentParser(prog=argv[0], add_help=False, allow_abbrev=False)
    early.add_argument("--data")
    options, rest = early.parse_known_args(argv[1:])
    if options.data:
        os.environ["TUNEYARD_DATA"] = os.path.abspath(os.path.expanduser(options.data))
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"

    import django
    from django.core.exceptions import ImproperlyConfigured
    from django.core.management import execute_from_command_line

    try:
        django.setup()
    except ImproperlyConfigured as error:
        print(f"tuneyard: {error}", file=sys.stderr)
        return 2
    execute_from_command_line([argv[0], *rest])
    return 0
