"""The long form of the test of whole graphs: python -m tests.property.graphs_long --count 3000 --jobs 16 cpu"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from queue import Empty, SimpleQueue

from tests.property.graph_trial import EMULATED, FORMS, run_graph_draw
from tests.property.trial import KINDS, QUICK_POCL

DRAWS_OF_A_PROCESS = 200  # compiled code is never unloaded


def failure(seed, kind, form):
    faulthandler.enable()
    try:
        run_graph_draw(seed, kind, form)
    except Exception:
        return traceback.format_exc(-4)
    return None


def run_seeds(seeds, kind):
    """Takes seeds until none is left, and returns those that failed. A crash costs only its own draw."""
    failed = []
    while not seeds.empty():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for _ in range(DRAWS_OF_A_PROCESS):
                try:
                    form, seed = seeds.get_nowait()
                    text = process.submit(failure, seed, kind, form).result()
                except Empty:
                    break
                except BrokenProcessPool:
                    text = f"The process died.\n{FORMS[form](seed).text}"
                if text:
                    failed.append((form, seed))
                    print(f"FAIL {form} seed {seed} on {kind}\n{text}\n", flush=True)
                    break  # after a fault, a device's context cannot be trusted
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS + EMULATED)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--only", nargs=1, choices=FORMS, help="by default each seed draws one of each")
    options = parser.parse_args()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.update(QUICK_POCL | dict(os.environ))
    seeds = SimpleQueue()
    for seed in range(options.start, options.start + options.count):
        for form in options.only or FORMS:
            seeds.put((form, seed))
    with ThreadPoolExecutor(options.jobs) as threads:
        jobs = [threads.submit(run_seeds, seeds, options.kind) for _ in range(options.jobs)]
        failed = sorted(seed for job in jobs for seed in job.result())
    print(f"{options.count} seeds on {options.kind}: {len(failed)} failed", *failed and [failed])
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
