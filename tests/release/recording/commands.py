"""What a release's commands leave with their user: schedules, a cache, an artifact and a program that links it."""

import copy
import json
import re
import shutil
import subprocess
from pathlib import Path

CPU = ["--target", "avx2", "--threads", "2"]
NETWORK = ["network.onnx", "--dim", "batch=1,2"]
# Run in the folder of the uploads.
SCHEDULED = {
    "avx2": [*NETWORK, *CPU],
    "t4": [*NETWORK, "--target", "t4"],
    "mali": [*NETWORK, "--target", "mali"],
    "h100": ["large.py", "--target", "h100"],
}
REMEMBERED = ["dense.py", *CPU]
CHECKED = ["tall_grid.py", "--target", "t4"]


def record(checkout, folder, scratch):
    def run(*words, **variables):
        return checkout.run(*words, cwd=folder / "uploads", TUNEYARD_LOCKS=str(scratch), **variables)

    (folder / "schedules").mkdir()
    for name, words in SCHEDULED.items():
        run("tune", *words, "--trials", "0", "--out", scratch / name)
        defaults = json.loads((scratch / name / "schedules.json").read_text())
        _write_other_knobs(run, words, defaults, folder / f"schedules/{name}.json")

    tuned = run("tune", *SCHEDULED["avx2"], "--trials", "8", "--out", folder / "artifact", "--json")
    shutil.rmtree(folder / "artifact/__pycache__", ignore_errors=True)
    shutil.copy(Path(__file__).with_name("program.c"), folder)
    compile_program = ["cc", "program.c", "-Iartifact", "-Lartifact", "-lmodel", "-s", "-o", "program"]
    subprocess.run(compile_program, cwd=folder, check=True)

    run("tune", *REMEMBERED, "--trials", "16", "--out", scratch / "dense", TUNEYARD_CACHE=str(folder / "cache"))
    commands = re.findall(r"(?m)^    (\w+) ", run("--help"))
    held = {
        "words": {"scheduled": SCHEDULED, "remembered": REMEMBERED, "checked": CHECKED, "tuned": SCHEDULED["avx2"]},
        "reports": {"tune": json.loads(tuned), "check": json.loads(run("check", *CHECKED, "--json"))},
        "flags": {
            command: sorted({*re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", text)})
            for command in commands
            for text in [run(command, "--help", TUNEYARD_DATA=str(scratch / "data"))]
        },
    }
    (folder / "held.json").write_text(json.dumps(held, indent=1))


def _write_other_knobs(run, words, document, path):
    """A default would apply even if the file were ignored, and a GPU's profile cannot be tuned without the GPU.

    So each task gets the first change of one knob that verifies.
    """
    pending = {index: _edits(task["schedule"]["knobs"]) for index, task in enumerate(document["tasks"])}
    defaults = copy.deepcopy(document)
    while edits := {index: edit for index, left in pending.items() if (edit := next(left, None))}:
        attempt = copy.deepcopy(document)
        for index, edit in edits.items():
            attempt["tasks"][index]["schedule"]["knobs"] |= edit
        path.write_text(json.dumps(attempt))
        checked = json.loads(run("check", *words, "--schedules", path, "--json"))["tasks"]
        for index in edits:
            if checked[index]["origin"] == "given":
                document["tasks"][index] = attempt["tasks"][index]
                del pending[index]
    assert document != defaults, f"no knob of {words} could be changed"
    path.write_text(json.dumps(document, indent=2))


def _edits(knobs):
    """Each switch flipped, then each number halved or doubled."""
    yield from ({knob: not value} for knob, value in knobs.items() if type(value) is bool)
    yield from ({knob: value // 2 if value > 1 else 2} for knob, value in knobs.items() if type(value) is int)
