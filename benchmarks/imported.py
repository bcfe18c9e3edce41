"""Time an imported model beside `nnUNetv2_predict` on the same scans, and compare their masks.

    python benchmarks/imported.py nnUNet_results/DATASET/TRAINER__PLANS__3d_fullres SCANS

SCANS is a folder in nnU-Net's naming. Both commands run with their defaults, in turns, and are
timed from start to end.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from machine import describe

import ibunet
from ibunet.devices import pick_device

NO_PRIMUS = Path(__file__).parents[1] / "tests" / "no_primus"


def seconds(program, *arguments, env=None):
    began = time.perf_counter()
    command = [Path(sys.executable).with_name(program), *arguments]
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.perf_counter() - began


def agreements(ours, theirs):
    """For each scan, the voxels that both label alike and that either labels."""
    for path in ours.values():
        a, b = (ibunet.read_volume(file).voxels for file in (path, theirs / path.name))
        either = (a > 0) | (b > 0)
        yield (a == b)[either].sum(), either.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("scans", type=Path)
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    folder, device = options.folder, pick_device()
    trainer, plans, configuration = folder.name.split("__")
    env = os.environ | {"nnUNet_results": str(folder.parents[1]), "PYTHONPATH": str(NO_PRIMUS)}
    times = {"theirs": [], "command": [], "python": []}
    with tempfile.TemporaryDirectory() as scratch:
        model, ours, theirs = (Path(scratch, name) for name in ("model", "ours", "theirs"))
        importing = seconds("ibunet", "import-nnunet", folder, "-o", model)
        checkpoints = ibunet.load(model).card.settings.checkpoints
        folds = [name.partition("/")[0].removeprefix("fold_") for name in checkpoints]
        which = "-d", folder.parent.name, "-tr", trainer, "-p", plans, "-c", configuration
        for _ in range(options.turns):
            where = "-i", options.scans, "-o", theirs, "-device", device.type
            arguments = *which, *where, "-f", *folds
            times["theirs"].append(seconds("nnUNetv2_predict", *arguments, env=env))
            where = options.scans, "-o", ours, "--overwrite"
            times["command"].append(seconds("ibunet", "predict", model, *where))
            began = time.perf_counter()
            masks = ibunet.predict(model, options.scans, ours, overwrite=True)
            times["python"].append(time.perf_counter() - began)
        same, labelled = zip(*agreements(masks, theirs), strict=True)
    other, command, python = map(statistics.median, times.values())
    worst = min(a / b for a, b in zip(same, labelled, strict=True) if b)
    print(describe(device, "nnunetv2"))
    print(
        "| Scans, folds | `nnUNetv2_predict` | `ibunet predict` | Ratio | Python | Import ", end=""
    )
    print("| Agreement | Worst scan |\n" + "| --- " * 8 + "|")
    print(
        f"| {len(masks)}, {len(folds)} | {other:.1f} s | {command:.1f} s | {other / command:.1f}× "
        f"| {python:.1f} s | {importing:.1f} s | {sum(same) / sum(labelled):.3%} | {worst:.3%} |"
    )


if __name__ == "__main__":
    main()
