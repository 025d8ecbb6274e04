"""Run ONNX's own node tests through compiler.onnx_backend.

    python -m benchmarks.node_tests RESULTS.jsonl [--device CPU] [--match REGEX] [--seconds N] [--again]

Results are appended as they come, so a second run goes on where the first stopped. A case that took the process down
is recorded as crashed. The exit status is 1 unless every case run so far passed or was refused as `unsupported`.
"""

import argparse
import json
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from compiler import onnx_backend
from compiler.ir.dtype import BFLOAT16

GOOD = ("passed", "unsupported")


def cases() -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow and divide by zero on purpose
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def run(case: Any, device: str = "CPU") -> tuple[str, str]:
    """The outcome (passed, unsupported, wrong or crashed) and its detail, at the case's own tolerances."""
    try:
        prepared = onnx_backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            results = prepared.run([_array(value) for value in inputs])
            for result, expected in zip(results, outputs, strict=True):
                answer, share = _array(expected), case.rtol
                if answer.dtype == result.dtype == BFLOAT16.numpy:  # as ONNX's own runner compares them
                    result, answer, share = result.astype(np.float32), answer.astype(np.float32), max(share, 2**-6)
                np.testing.assert_allclose(result, answer, share, case.atol, strict=True)
    except onnx_backend.Refused as refusal:
        is_unsupported = all(found.code == "unsupported" for found in refusal.findings)
        return "unsupported" if is_unsupported else "crashed", str(refusal)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    except Exception:
        return "crashed", traceback.format_exc(-3)
    return "passed", ""


def _array(value: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--match", default="", help="only the cases whose name has this pattern")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    parser.add_argument("--again", action="store_true", help="also run again what was wrong or crashed")
    args = parser.parse_args()
    args.results.touch()
    done = {row["name"]: row for row in map(json.loads, args.results.read_text().splitlines())}
    chosen = [case for case in cases() if re.search(args.match, case.name)]
    deadline = time.monotonic() + args.seconds
    with args.results.open("a") as log:

        def record(name: str, outcome: str, detail: str) -> None:
            done[name] = {"name": name, "outcome": outcome, "detail": detail[:1000]}
            print(json.dumps(done[name]), file=log, flush=True)

        for case in chosen:
            is_due = case.name not in done or (args.again and done[case.name]["outcome"] not in GOOD)
            if is_due and time.monotonic() < deadline:
                record(case.name, "crashed", "The process ended.")
                record(case.name, *run(case, args.device))
    rows = [done[case.name] for case in chosen if case.name in done]
    bad = [row for row in rows if row["outcome"] not in GOOD]
    for row in bad:
        print(f"{row['outcome']}: {row['name']}: {row['detail']}")
    print(f"{len(rows)} of {len(chosen)} run:", dict(Counter(row["outcome"] for row in rows)))
    return 1 if bad else 0


if __name__ == "__main__":
    sys.exit(main())
