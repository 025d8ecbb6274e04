"""The long form of the property test: python -m tests.property.long --count 2000 cpu opencl nvrtc"""

import argparse
import faulthandler
import itertools
import os
import subprocess
import sys
import traceback
from collections import Counter

from tests.property.trial import FORMS, KINDS, QUICK_POCL, run_draw


def run_seeds(seeds, kinds, forms):
    seen, failed = Counter(), 0
    for seed in seeds:
        for kind, form in itertools.product(kinds, forms):
            try:
                seen.update({f"{kind} {name}": count for name, count in run_draw(seed, kind, form).items()})
            except Exception:
                failed += 1
                print(f"FAIL {form} seed {seed} on {kind}\n{traceback.format_exc(-3)[-1500:]}", flush=True)
    print(f"{len(seeds)} seeds on {', '.join(kinds)}: {failed} failed; {dict(sorted(seen.items()))}")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=1, help="processes, each with a range of seeds")
    parser.add_argument("--only", nargs=1, choices=FORMS, help="by default each seed draws one of each")
    options = parser.parse_args()
    os.environ.update(QUICK_POCL | dict(os.environ))
    seeds = range(options.first, options.first + options.count)
    if options.jobs == 1:
        faulthandler.enable()
        return bool(run_seeds(seeds, options.kinds, options.only or FORMS))
    share = -(-len(seeds) // options.jobs)
    command = [
        sys.executable,
        "-m",
        "tests.property.long",
        *options.kinds,
        *(f"--only={form}" for form in options.only or ()),
    ]
    parts = [seeds[start : start + share] for start in range(0, len(seeds), share)]
    jobs = [subprocess.Popen([*command, f"--first={part.start}", f"--count={len(part)}"]) for part in parts]
    return sum(job.wait() != 0 for job in jobs)


if __name__ == "__main__":
    sys.exit(main())
