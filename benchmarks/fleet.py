"""How the fleet scales, and whether a worker's memory stays flat.

    python -m benchmarks.fleet scaling     # one node against eight, on PostgreSQL and Redis
    python -m benchmarks.fleet memory      # one worker, embedded, over 5,000 real trials

Workers, broker, database, reading and building are real. For `scaling`, the devices only wait, and the budget is
the one that 32 tasks get by default.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.deployment import backends
from tests.deployment.workloads import write_model
from tests.server import TUNEYARD, Process, Site, descendants, environment, up


def simulated_node(args: argparse.Namespace) -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
    import django

    django.setup()
    from compiler import pipeline, runtime
    from tasks.worker import Worker
    from tests.tasks import simulated

    simulated.Tuner.seconds_per_trial = args.wait
    pipeline.Tuner = simulated.Tuner
    Worker(runtime.find_device("cpu"), args.name).serve()


def scaling(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        [port] = backends.free_ports(1)
        env = environment(
            TUNEYARD_URL=f"http://127.0.0.1:{port}",
            TUNEYARD_DATA=str(folder),
            TUNEYARD_DATABASE_URL=stack.enter_context(backends.postgres()),
            TUNEYARD_BROKER_URL=stack.enter_context(backends.redis(folder)).url,
            TUNEYARD_STORAGE_URL=(folder / "files").as_uri(),
        )
        server = Process([*TUNEYARD, "serve", "--port", port, "--processes", 1], folder / "server.log", env)
        stack.callback(server.interrupt)
        server.expect("administrator")
        site = Site(server, env["TUNEYARD_URL"], env)
        write_model(folder / "layers.onnx", widths=range(32, 32 + args.tasks + 1))

        nodes: list[Process] = []
        seconds = {}
        for count in (args.nodes, 1):
            while len(nodes) > count:
                nodes.pop().kill()
            while len(nodes) < count:
                name = f"node{len(nodes)}"
                command = [sys.executable, "-m", "benchmarks.fleet", "node", name, "--wait", args.wait]
                nodes.append(Process(command, folder / f"{name}.log", env))
                stack.callback(nodes[-1].kill)
            for node in nodes:
                node.expect("is ready")
            assert site.client  # Making the token is no part of the run.
            started = time.monotonic()
            run = site.submit(folder / "layers.onnx", trials=args.trials)
            while (report := site.client.run(run).report()).active:
                time.sleep(0.25)
            seconds[count] = time.monotonic() - started
            assert (report.state, report.trials, len(report.tasks)) == ("succeeded", args.trials, args.tasks)
            waiting = args.trials * args.wait / count
            print(f"{count} node(s): {seconds[count]:.1f} s from upload to artifact, {waiting:.1f} s of it waiting")
        print(f"{args.nodes} nodes are {seconds[1] / seconds[args.nodes]:.2f} times as fast as one")


def resident_mb(pid: int) -> float:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    except OSError:
        return 0.0


def memory(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name, up(Path(name)) as site:
        write_model(Path(name, "layers.onnx"), widths=range(96, 96 + args.tasks + 1), rows=64)
        run = site.submit(Path(name, "layers.onnx"), trials=args.trials)
        site.process.expect("is ready")
        children = descendants(site.process.popen.pid)
        worker = next(pid for pid in children if b"worker\0--supervised" in Path(f"/proc/{pid}/cmdline").read_bytes())
        print("trials  seconds  worker MB  its children MB")
        started, mark = time.monotonic(), 0
        while (report := site.client.run(run).report()).active:
            if report.trials >= mark + args.trials // 10:
                mark += args.trials // 10
                below, elapsed = sum(map(resident_mb, descendants(worker))), time.monotonic() - started
                print(f"{report.trials:6}  {elapsed:7.0f}  {resident_mb(worker):9.0f}  {below:15.0f}", flush=True)
            time.sleep(0.5)
        print(f"The run {report.state} after {report.trials} trials; the worker has {resident_mb(worker):.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run, trials in [(scaling, 560), (memory, 5000)]:
        command = commands.add_parser(run.__name__)
        command.add_argument("--tasks", type=int, default=32)
        command.add_argument("--trials", type=int, default=trials)
        command.set_defaults(run=run)
    node = commands.add_parser("node")
    node.add_argument("name")
    node.set_defaults(run=simulated_node)
    for command in (commands.choices["scaling"], node):
        command.add_argument("--wait", type=float, default=1.0, help="seconds that a simulated trial takes")
    commands.choices["scaling"].add_argument("--nodes", type=int, default=8)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
