"""Time each feature through the command and through Python, on small and large synthetic scans.

    python benchmarks/commands.py

A command's time includes starting Python; Python's is that of the call alone. The models are
thin and coarse, so that these figures show everything around the network, which
`against_nnunet.py` times. Peak memory is the command's, and needs Linux.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import inputs
from inputs import RAW, Phantom
from machine import describe

import ibunet
from ibunet.devices import pick_device

# The scans, how many, and the spacing of the model
INPUTS = {
    "36×50×35, 2 labels": (Phantom((36, 50, 35), (1, 1, 1)), 8, 1),
    "512×512×150, 2 labels": (Phantom((512, 512, 150), (0.8, 0.8, 2)), 2, 3),
    "512×512×150, 99 labels": (Phantom((512, 512, 150), (0.8, 0.8, 2), labels=99), 2, 3),
}
THIN = ("spacing_mm", "patch_size", "strides", "kernels", "widths")
STUDY = """
dataset = "data"
flips = false
split.sizes = [1]
corruptions.noise = [0.5]
[[models]]
name = "thin"
steps = 1
"""
# A child's peak starts from its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
"""


def command(*arguments):
    line = [sys.executable, "-c", MEASURE, sys.executable, "-m", "ibunet", *map(str, arguments)]
    seconds, gibibytes = map(float, subprocess.check_output(line).split())
    return f"{seconds:.2f} s | {gibibytes:.2f} GiB"


def call(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return f"{time.perf_counter() - began:.2f} s"


def rows(phantom, cases, model_mm):
    inputs.synthetic(Path(), [phantom] * cases)
    inputs.write_moved(Path(), Path("shifted"))
    RAW.rename("data")
    scan = "data/imagesTr/c0000_0000.nii.gz"
    yield f"`check`, {cases} cases", call(ibunet.check, "data"), command("check", "data")
    yield f"`plan`, {cases} cases", call(ibunet.plan, "data"), command("plan", "data")
    inputs.thin(ibunet.plan("data"), model_mm).write("plan.json")
    yield (
        f"`train`, {cases} cases, 1 step",
        call(ibunet.train, "data", "a", plan="plan.json", steps=1),
        command("train", "data", "-o", "b", "--plan", "plan.json", "--steps", 1),
    )
    yield (
        "`predict --no-flips`, 1 scan",
        call(ibunet.predict, "a", scan, "c", flips=False),
        command("predict", "a", scan, "-o", "d", "--no-flips"),
    )
    yield (
        "`explain`, 1 scan",
        call(ibunet.explain, "a", scan, "e"),
        command("explain", "a", scan, "-o", "f"),
    )
    yield "`export`", call(ibunet.export, "a", "a.onnx"), command("export", "a", "-o", "b.onnx")
    yield (
        f"`evaluate`, {cases} cases",
        call(ibunet.evaluate, "shifted", "data"),
        command("evaluate", "shifted", "data"),
    )
    yield (
        f"`compare`, 2 × {cases} cases",
        call(ibunet.compare, ["shifted", "data/labelsTr"], "data", report="g.html"),
        command("compare", "shifted", "data/labelsTr", "data"),
    )
    plan = json.loads(Path("plan.json").read_text())
    changes = "".join(f"plan_changes.{name} = {plan[name]}\n" for name in THIN)
    Path("study.toml").write_text(STUDY + changes)
    yield (
        f"`study`, 1 step, {cases - 1} to test, clean and noisy",
        call(ibunet.study, "study.toml", "h"),
        command("study", "study.toml", "-o", "i"),
    )


def main():
    warnings.simplefilter("ignore")
    print(describe(pick_device()))
    print("| Input | Work | Python | Command | Peak memory |\n| --- | --- | --- | --- | --- |")
    print(f"| | `--help` | | {command('--help')} |")
    for name, sizes in INPUTS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for index, row in enumerate(rows(*sizes)):
                print(f"| {'' if index else name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
