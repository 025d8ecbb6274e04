"""How few trials the search needs, replayed over stored tables of measured spaces.

    python benchmarks/search.py measure [NAME ...] --points 300
    python benchmarks/search.py replay [NAME ...]

`measure` times a seeded random sample of a kernel's space several times over, and resumes where it stopped. `replay`
needs no device. It counts the trials until a schedule within 5% of the table's best has been measured: for the real
search, which sees one noisy time a trial, for the analytic estimate's order, and for a random order.
"""

import argparse
import json
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import harness
from kernel_cases import CASES

from compiler import pipeline
from compiler.measure import measurer
from compiler.options import Options
from compiler.tune.ranking import Point, Ranker, points_of
from compiler.tune.records import Trial

KERNELS = ("matmul_1024", "matmul_prime", "stem_conv", "conv_relu", "attention_scores")
WITHIN = 1.05
REPEATED = 80  # of the fastest points
BATCH = 4
KEPT_SHARE = 0.8  # of the table in each replay, so that the estimate's order is not one lucky or unlucky draw
Table = dict[str, list[Trial]]  # by schedule id


def table_path(name: str, args: argparse.Namespace) -> Path:
    return args.work / f"search-{args.target}" / f"{name}.jsonl"


def load(path: Path) -> Table:
    table: Table = {}
    for line in path.read_text().splitlines():
        trial = Trial.from_json(json.loads(line))
        table.setdefault(trial.schedule.id, []).append(trial)
    return table


def true_ms(trials: list[Trial]) -> float:
    """The lower quartile, since noise only adds time. Infinite for a schedule that has failed."""
    return sorted(trial.time_ms for trial in trials)[len(trials) // 4] if all(t.ok for t in trials) else math.inf


def measure(name: str, args: argparse.Namespace) -> None:
    measurer.CAREFUL_SECONDS = measurer.SEARCH_SECONDS  # so that each time is as noisy as one that a search sees
    options = Options(target=args.target, threads=args.threads if args.target == "cpu" else None)
    placement = pipeline.place(options, must_measure=True)
    (task,) = pipeline.prepare(CASES[name].path, options, placement.target).tasks
    points = points_of(task.kernel, placement.target)
    sample = random.Random(0).sample(points, len(points))[: args.points]
    path = table_path(name, args)
    path.parent.mkdir(parents=True, exist_ok=True)
    with pipeline.Tuner(placement.target, placement.device) as tuner, path.open("a", buffering=1) as file:
        table, search = load(path), tuner.search(task, pipeline.TaskState(), ())
        for repeat in range(args.repeats):
            # One time is enough to tell that a point is nowhere near the best.
            near = sorted(sample, key=lambda point: true_ms(table[point.id]))[:REPEATED] if repeat else sample
            due = [point.schedule for point in near if len(table.setdefault(point.id, [])) <= repeat]
            for start in range(0, len(due), 4 * tuner.width):
                for trial in search.measure_each(due[start : start + 4 * tuner.width]):
                    table[trial.schedule.id].append(trial)
                    print(json.dumps(trial.to_json()), file=file)
    print(f"{name}: {len(sample)} of {len(points)} points are in {path}", flush=True)


def searched(points: list[Point], table: Table, chance: random.Random) -> Iterator[Point]:
    ranker, trials, seen = Ranker(points, str(chance.random())), [], set()
    while batch := ranker.propose(BATCH, trials, seen):
        yield from batch
        trials += [chance.choice(table[point.id]) for point in batch]
        seen.update(point.id for point in batch)


STRATEGIES: dict[str, Callable[[list[Point], Table, random.Random], Iterable[Point]]] = {
    "XGBoost": searched,
    "Estimate alone": lambda points, table, chance: sorted(points, key=lambda point: point.estimate_ms),
    "Random": lambda points, table, chance: points,
}


def replay(name: str, args: argparse.Namespace) -> dict[str, object]:
    table = load(table_path(name, args))
    working = {key: trials for key, trials in table.items() if all(trial.ok for trial in trials)}
    times = {key: true_ms(trials) for key, trials in working.items()}
    every = [Point(one.schedule, one.estimate_ms, one.features) for one, *_ in working.values()]
    counts: dict[str, list[int]] = {strategy: [] for strategy in STRATEGIES}
    for seed in range(args.seeds):
        chance = random.Random(seed)
        points = chance.sample(every, int(KEPT_SHARE * len(every)))
        goal = WITHIN * min(times[point.id] for point in points)
        for strategy, order in STRATEGIES.items():
            tried = enumerate(order(points, table, chance), 1)
            counts[strategy].append(next(count for count, point in tried if times[point.id] <= goal))
    return {"name": name, "points": len(every), **{key: statistics.mean(found) for key, found in counts.items()}}


def main() -> int:
    parser = harness.arguments(__doc__, steps=("measure", "replay"))
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default: {', '.join(KERNELS)}")
    parser.add_argument("--points", type=int, default=300, help="of each space")
    parser.add_argument("--repeats", type=int, default=5, help="of the fastest points")
    parser.add_argument("--seeds", type=int, default=50, help="replays to average")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in CASES]:
        parser.error(f"no such kernel: {', '.join(unknown)}")
    step = measure if args.step == "measure" else replay
    results, failed = harness.each(args.names or KERNELS, partial(step, args=args))
    if args.step == "replay" and results:
        rows = [[one["name"], str(one["points"]), *(f"{one[name]:.1f}" for name in STRATEGIES)] for one in results]
        rows.append(["Mean", "", *(f"{statistics.mean(one[name] for one in results):.1f}" for name in STRATEGIES)])
        print("Mean trials to come within 5% of the best:\n")
        print(harness.markdown([["Kernel", "Points", *STRATEGIES], *rows]))
        table_path("results", args).with_suffix(".json").write_text(json.dumps(results, indent=1))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
