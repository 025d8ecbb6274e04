import argparse
import sys
from typing import Any

from django.core.management import BaseCommand

from tuneyard import submit


class Command(BaseCommand):
    help = submit.SUMMARY
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        submit.add_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        sys.exit(submit.execute(argparse.Namespace(**options)))
