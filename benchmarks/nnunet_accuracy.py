"""Train `nnunetv2` as a study file trains its first model, and score it on the same test scans.

    python benchmarks/nnunet_accuracy.py STUDY.toml -o DIR

It keeps its own plan, recipe and flips. Its rate decays with each step, so that a short run ends
properly. The masks of each training set and condition go to DIR, where `ibunet compare` reads them.
"""

import argparse
import tempfile
from pathlib import Path

import inputs
import numpy as np
import theirs
from turns import Turn, take

import ibunet
from ibunet.devices import pick_device
from ibunet.progress import quiet
from ibunet.studies.corruptions import corrupt
from ibunet.studies.design import read_design
from ibunet.studies.splits import divide, read_cases
from ibunet.volumes.geometry import Orientation


def learn(turn, steps, test, labels, states, out):

    theirs.prepare(turn)
    trainer = theirs.make_trainer(turn, "all")
    trainer.num_epochs = steps
    trainer.on_train_start()
    trainer.network.train()
    for step in range(steps):
        trainer.lr_scheduler.step(step)
        trainer.train_step(next(trainer.dataloader_train))
    trainer.on_train_end()
    trainer.set_deep_supervision_enabled(False)
    predictor = theirs.make_predictor(
        trainer, getattr(trainer.network, "_orig_mod", trainer.network)
    )
    for kind, strength in states:
        for summary in test:
            scan = summary.case.read()[0]
            seen = corrupt(scan, summary, kind, strength) if kind != "clean" else scan
            axes = Orientation.of(scan.affine)  # those in which it read the training scans
            image, spacing = axes.view(seen.channels).copy(), axes.spacing_mm(scan)
            codes = predictor.predict_single_npy_array(image, {"spacing": spacing})
            mask = np.zeros(scan.shape, np.uint32)
            axes.view(mask)[...] = np.array([0, *labels.values])[codes]
            path = out / f"{kind}-{strength:g}" / f"{summary.case.name}.nii.gz"
            ibunet.write_volume(ibunet.Volume(mask, scan.affine), path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("study", type=Path)
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, help="instead of the first model's")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    design, device = read_design(options.study), pick_device(options.device).type
    survey, steps = read_cases(design, quiet), options.steps or design.models[0].steps
    states = [("clean", 0), *((kind, s) for kind, some in design.corruptions for s in some)]
    print("| Trained on | Test scans | Dice | Surface Dice | HD95 (mm) |\n" + "| --- " * 5 + "|")
    for division in divide(survey, design.split):
        name, out = division.training.name, options.out / division.training.name
        with tempfile.TemporaryDirectory() as root:
            inputs.real(Path(root), design.dataset, names=[s.case.name for s in division.train])
            work = {"test": division.test, "labels": survey.labels, "states": states, "out": out}
            take("nnunet_accuracy", "learn", Turn(Path(root), device), steps=steps, **work)
        for kind, strength in states:
            masks, cases = out / f"{kind}-{strength:g}", [s.case.name for s in division.test]
            mean = ibunet.evaluate(masks, design.dataset, cases=cases).mean
            scores = f"{mean.dice:.3f} | {mean.surface_dice:.3f} | {mean.hd95:.2f}"
            print(f"| {name} | {masks.name} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
