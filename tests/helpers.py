"""Small synthetic scans, datasets and plans."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

import ibunet
from ibunet.cli.app import app
from ibunet.models.card import Settings
from ibunet.networks.backbones.base import Layout
from ibunet.networks.build import BACKBONES
from ibunet.networks.settings import NetworkSettings
from ibunet.planning.planner import make_plan
from ibunet.recipes import ROBUST
from ibunet.training.data import TrainingData
from ibunet.training.step import Step

CPU = torch.device("cpu")
LAST = torch.channels_last_3d
THICK = {
    "widths": (4, 8, 8, 8),
    "kernels": ((1, 3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3)),
    "strides": ((1, 1, 1), (1, 2, 2), (2, 2, 2), (1, 2, 2)),
    "patch_size": (6, 16, 24),
}
PUBLIC = Path(__file__).parents[2] / "shared" / "data"
needs_public_data = pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public scans are absent")


def save(path, voxels, affine=None):
    """Write a NIfTI file with nibabel, whatever its ending's case."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(voxels, np.eye(4) if affine is None else affine, dtype=voxels.dtype)
    plain = path.with_name("saving.nii.gz" if path.name.lower().endswith(".gz") else "saving.nii")
    image.to_filename(plain)
    return plain.replace(path)


def oblique(spacing=(1.0, 1.2, 2.0), degrees=(12, -20, 25)):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing
    affine[:3, 3] = [-31.5, 40.25, 7]
    return affine


def stored_as(voxels, affine, order, flips):
    """The same volume in the world under another axis order, by nibabel."""
    turn = np.column_stack([order, np.where(flips, -1, 1)])
    moved = affine @ nib.orientations.inv_ornt_aff(turn, voxels.shape)
    return nib.orientations.apply_orientation(voxels, turn), moved


def scene(seed, shape=(16, 16, 16), values=(1, 2)):
    """A noisy scan and its mask: a bright ball (values[0]) with a brighter core (values[1])."""
    rng = np.random.default_rng(seed)
    centre = (np.array(shape) - 1) / 2 + rng.uniform(-1, 1, 3)
    distance = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1)
    depth = (distance < 6).astype(int) + (distance < 3.5)
    image = 100 + 100 * depth + rng.normal(0, 8, shape)
    mask = np.array([0, values[0], values[-1]])[depth]
    return image.astype(np.float32), mask.astype(np.uint16)


def plain_dataset(root, count=4, affine=None, **scene_options):
    for seed in range(count):
        image, mask = scene(seed, **scene_options)
        save(root / "images" / f"c{seed}.nii.gz", image, affine)
        save(root / "masks" / f"c{seed}.nii.gz", mask, affine)
    return root


def raw_dataset(root, cases, *, channels=("MR",), labels=None, affines=None, **descriptor):
    """nnU-Net's layout, from (image, mask) pairs; every channel gets the image."""
    for index, (image, mask) in enumerate(cases):
        affine = affines[index] if affines else None
        for channel in range(len(channels)):
            save(root / "imagesTr" / f"c{index}_{channel:04}.nii.gz", image, affine)
        save(root / "labelsTr" / f"c{index}.nii.gz", mask, affine)
    descriptor |= {
        "channel_names": dict(enumerate(channels)),
        "labels": labels or {"background": 0, "shell": 1, "core": 2},
        "numTraining": len(cases),
        "file_ending": ".nii.gz",
    }
    (root / "dataset.json").write_text(json.dumps(descriptor))
    return root


def narrow(plan, **changes):
    """The plan with a thin network, which trains in moments."""
    return plan.model_copy(update={"widths": (8,) * len(plan.widths), **changes})


def train_small(dataset, out, **options):
    plan = narrow(make_plan(ibunet.check(dataset, cases=options.get("cases"))))
    return ibunet.train(dataset, out, **{"plan": plan, "device": "cpu", "steps": 3, **options})


def settings_for(survey, recipe=ROBUST, backbone="nnunet", **plan_changes):
    return Settings(
        plan=narrow(make_plan(survey), **plan_changes),
        labels=survey.labels,
        network=NetworkSettings(backbone=backbone),
        recipe=recipe,
        seed=0,
        steps=10,
        seconds=None,
        cases=(),
        folds=(),
        data="",
    )


def make_step(dataset, recipe=ROBUST, device=CPU, cache=None, held_out=(), **plan_changes):
    survey = ibunet.check(dataset)
    settings = settings_for(survey, recipe, **plan_changes)
    data = TrainingData(
        survey.cases, settings, device, cache=cache, spill=None, progress=lambda _: None
    )
    return Step(settings, data.feed(held_out), device, seed=0)


def make_network(backbone="nnunet", inputs=1, outputs=3, ib=True, **changes):
    """An initialised network, by default thin and for thick slices."""
    ib = NetworkSettings(ib=ib).ib or None
    network = BACKBONES[backbone](Layout(inputs=inputs, outputs=outputs, ib=ib, **THICK | changes))
    network.initialise(torch.Generator().manual_seed(0))
    return network


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())
