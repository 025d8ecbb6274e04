"""Page times with many runs and trials, while browsers poll, and the number of queries behind each page.

    python -m benchmarks.pages [--runs 1000] [--trials 1000000] [--browsers 20] [--postgres]

One real run of a small model is copied until the database has that size. Queries are counted before and after.
"""

import argparse
import http.client
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tests.deployment import backends
from tests.deployment.workloads import write_model
from tests.server import TUNEYARD, Process, set_up_django

PAGES = [
    *("/", "/inbox", "/nodes", "/workloads", "/workloads/{workload}", "/failures/{failure}", "/api/v1/runs/{run}"),
    *("/runs/{run}", "/runs/{run}/failures", "/runs/{run}/build", "/tasks/{task}", "/tasks/{task}/failures"),
]


def first_run(folder: Path) -> tuple[Any, Any]:
    from django.core.files.base import ContentFile

    from compiler.options import Options
    from tasks import services
    from tests import work

    user, project = work.member()
    write_model(folder / "layers.onnx")
    upload = ContentFile((folder / "layers.onnx").read_bytes(), "layers.onnx")
    os.environ["TUNEYARD_FAULTS"] = "1:wrong"
    [run] = services.submit(project, user, upload, Options(trials=40))
    work.drive(run)
    assert run.state == "succeeded", (run.error, run.findings)
    return user, run


def copy_run(original: Any, trials: int) -> None:
    """The trials are multiplied inside the database, which is many times as fast as through the ORM."""
    from django.db import connection, transaction

    from tasks.models import Event, Occurrence, Run, Trial

    columns = [
        f'"{field.column}"' for field in Trial._meta.concrete_fields if field.name not in ("id", "task", "number")
    ]
    insert = f"""
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < %s)
        INSERT INTO tasks_trial (task_id, number, {", ".join(columns)})
        SELECT %s, i, {", ".join(columns)} FROM n JOIN tasks_trial ON task_id = %s AND number = 1 + (i - 1) %% %s"""
    with transaction.atomic(), connection.cursor() as cursor:
        run, tasks = Run.objects.get(pk=original.pk), list(original.tasks.all())
        run.pk, run.trial_count = None, trials
        run.save()
        Event.objects.create(project=run.project, workload=run.workload, run=run, text="started a run")
        for task in tasks:
            source, length, task.pk, task.run = task.pk, task.last_number, None, run
            task.trial_count = task.last_number = trials // len(tasks)
            task.save()
            cursor.execute(insert, [task.trial_count, task.pk, source, length])
            for occurrence in Occurrence.objects.filter(task_id=source):
                occurrence.pk, occurrence.run, occurrence.task = None, run, task
                occurrence.save()


def query_counts(client: Any, place: dict[str, int]) -> dict[str, int]:
    from django.db import connection
    from django.test.utils import CaptureQueriesContext

    counts = {}
    for page in PAGES:
        assert client.get(page.format(**place)).status_code == 200, page  # Also fills any cache.
        with CaptureQueriesContext(connection) as queries:
            client.get(page.format(**place))
        counts[page] = len(queries)
    return counts


def browse(
    port: int, headers: dict[str, str], places: list[dict], seconds: float, seed: int
) -> list[tuple[str, float]]:
    """One browser, which asks for a whole page once a second."""
    rng, times, deadline = random.Random(seed), [], time.monotonic() + seconds
    time.sleep(rng.random())
    while (started := time.monotonic()) < deadline:
        page, connection = rng.choice(PAGES), http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", page.format(**rng.choice(places)), headers=headers)
        response = connection.getresponse()
        assert response.read() and response.status == 200, (page, response.status)
        connection.close()
        times.append((page, 1000 * (time.monotonic() - started)))
        time.sleep(max(0.0, started + 1 - time.monotonic()))
    return times


def measure(args: argparse.Namespace, folder: Path, stack: ExitStack) -> None:
    from django.core.management import call_command
    from django.db import connection
    from django.test import Client

    from tasks.models import Failure, Task, Trial
    from webapp import accounts

    call_command("migrate", verbosity=0)
    user, run = first_run(folder)
    headers = {"Host": "127.0.0.1", "Authorization": f"Bearer {accounts.create_token(user, 'benchmark')}"}
    client = Client(headers=headers)
    client.force_login(user)
    headers["Cookie"] = "; ".join(f"{name}={cookie.value}" for name, cookie in client.cookies.items())
    common = {"workload": run.workload_id, "failure": Failure.objects.latest("pk").pk}
    before = query_counts(client, {"run": run.pk, "task": run.tasks.first().pk, **common})
    for _ in range(args.runs):
        copy_run(run, args.trials // args.runs)
    places = [
        {"run": run, "task": task, **common} for run, task in Task.objects.values_list("run", "pk").order_by("pk")
    ]
    after = query_counts(client, places[-len(run.tasks.all())])
    print(f"{args.runs + 1:,} runs and {Trial.objects.count():,} trials on {connection.vendor}")

    [port] = backends.free_ports(1)
    server = Process([*TUNEYARD, "serve", "--port", port], folder / "server.log", dict(os.environ))
    stack.callback(server.interrupt)
    server.expect("administrator")
    with ThreadPoolExecutor(args.browsers) as pool:
        for seconds in (3, args.seconds):  # The first round lets the web processes load their code and templates.
            rounds = list(pool.map(lambda i, s=seconds: browse(port, headers, places, s, i), range(args.browsers)))
    times = defaultdict(list)
    for page, ms in (sample for samples in rounds for sample in samples):
        times[page].append(ms)
        times["all"].append(ms)
    print(f"{'page':26}{'requests':>9}{'median ms':>11}{'95% ms':>8}  queries, 1 run -> all")
    for page in [*PAGES, "all"]:
        if ordered := sorted(times[page]):
            slow = ordered[int(0.95 * len(ordered))]
            counts = f"  {before[page]} -> {after[page]}" if page in before else ""
            print(f"{page:26}{len(ordered):9}{statistics.median(ordered):11.0f}{slow:8.0f}{counts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in [("runs", 1000), ("trials", 1_000_000), ("browsers", 20), ("seconds", 30)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--postgres", action="store_true", help="instead of SQLite")
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        variables = {}
        if args.postgres:
            variables["TUNEYARD_DATABASE_URL"] = stack.enter_context(backends.postgres())
            variables["TUNEYARD_BROKER_URL"] = stack.enter_context(backends.redis(folder)).url
            variables["TUNEYARD_STORAGE_URL"] = (folder / "files").as_uri()
        set_up_django(folder, **variables)
        measure(args, folder, stack)


if __name__ == "__main__":
    main()
