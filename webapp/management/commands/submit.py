import argparse
import sys
from typing import Any

from django.core.management import BaseCommand

from tuneyard import client


class Command(BaseCommand):
    help = client.SUMMARY
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        client.add_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        sys.exit(client.run(argparse.Namespace(**options)))
