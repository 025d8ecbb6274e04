"""How long the IR explorer takes to answer a knob's edit, on every example.

    python -m benchmarks.edits [TARGET ...]

Each knob of each task is changed once. A time covers the whole request: lowering, verifying and rendering the page.
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from tests.server import set_up_django
from tests.support import EXAMPLES


def edit_seconds(client: Any, task: Any) -> Iterator[float]:
    address = f"/tasks/{task.pk}/code"
    page = client.get(address, follow=True).context
    for knob in page["knobs"]:
        if other := next((value for value, _ in reversed(knob.options) if value != knob.value), None):
            query = {**page["fields"], f"knob.{knob.name}": other, "changed": f"knob.{knob.name}"}
            began = time.perf_counter()
            assert client.get(address, query, follow=True).status_code == 200
            yield time.perf_counter() - began


def measure(targets: list[str]) -> None:
    from django.core.management import call_command
    from django.test import Client
    from django.test.utils import setup_test_environment

    from tests import work

    logging.disable(logging.INFO)
    setup_test_environment()  # gives responses their templates' context
    call_command("migrate", verbosity=0)
    user, project = work.member()
    client = Client()
    client.force_login(user)
    for target in targets:
        times: list[tuple[float, str]] = []
        for path in sorted(EXAMPLES.glob("*/*.py")):
            schedule = "own" if path.parent.name == "schedules" else "auto"
            example = str(path.relative_to(EXAMPLES))
            run = work.submit(project, user, example, target=target, trials=0, schedule=schedule)
            work.drive(run)
            times += [(seconds, path.stem) for task in run.tasks.all() for seconds in edit_seconds(client, task)]
        median, (slowest, name) = statistics.median(seconds for seconds, _ in times), max(times)
        print(f"{target}: {len(times)} edits, median {median:.2f} s, slowest {slowest:.2f} s ({name})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", default=["cpu", "h100", "mali"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        set_up_django(folder)
        measure(args.targets)


if __name__ == "__main__":
    main()
