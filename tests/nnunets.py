"""Small models that the real `nnunetv2` plans, trains and predicts with."""

import json
import os
import runpy
from pathlib import Path
from unittest import mock

import nibabel as nib
import numpy as np
import torch
from helpers import CPU, raw_dataset, scene

NAME = "Dataset001_Scenes"
NO_PRIMUS = Path(__file__).with_name("no_primus")
runpy.run_path(NO_PRIMUS / "sitecustomize.py")


def environment(root, **more):
    folders = {f"nnUNet_{n}": str(root / f"nnUNet_{n}") for n in ("raw", "preprocessed", "results")}
    return (
        folders | {"nnUNet_n_proc_DA": "1", "nnUNet_def_n_proc": "1", "OMP_NUM_THREADS": "1"} | more
    )


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def prepare(root, cases, **descriptor):
    """Plan and preprocess (image, mask) pairs, for a thin network. Returns the raw dataset."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.experiment_planning.dataset_fingerprint import fingerprint_extractor
    from nnunetv2.preprocessing.preprocessors import default_preprocessor

    def thin(plans):
        network = plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]
        network["features_per_stage"] = [8] * network["n_stages"]

    raw = raw_dataset(root / "nnUNet_raw" / NAME, cases, **descriptor)
    with (
        mock.patch.dict(os.environ, environment(root)),
        mock.patch.object(fingerprint_extractor, "multiprocessing", _Forking),
        mock.patch.object(default_preprocessor, "multiprocessing", _Forking),
    ):
        extractor = fingerprint_extractor.DatasetFingerprintExtractor(1, 1)
        extractor.num_foreground_voxels_for_intensitystats = 1e5
        extractor.run()
        api.plan_experiments([1])
        edit(root / "nnUNet_preprocessed" / NAME / "nnUNetPlans.json", thin)
        api.preprocess([1], "nnUNetPlans", ["3d_fullres"], [1])
    return raw


class _Forking:
    """In place of `multiprocessing`, as each spawned worker would import PyTorch for seconds."""

    @staticmethod
    def get_context(_):
        import multiprocessing

        return multiprocessing.get_context("fork")


def train(root, folds, trainer="nnUNetTrainerVanillaAdam", steps=40):
    """Returns the model's folder."""
    from nnunetv2.run.run_training import get_trainer_from_args

    with mock.patch.dict(os.environ, environment(root, nnUNet_n_proc_DA="0")):
        for fold in folds:
            torch.manual_seed(0)
            np.random.seed(0)
            made = get_trainer_from_args("1", "3d_fullres", fold, trainer, device=CPU)
            made.num_epochs, made.num_iterations_per_epoch = 1, steps
            made.num_val_iterations_per_epoch = 1
            made.logger.plot_progress_png = lambda _: None
            made.run_training()
    return Path(made.output_folder_base)


def predict(folder, scans, out, folds=None):
    """The masks of `nnUNetv2_predict --sequential`, for each scan's list of files."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    out.mkdir()
    predictor = nnUNetPredictor(device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder), folds)
    predictor.predict_from_files_sequential([[*map(str, files)] for files in scans], str(out))
    return out


def agreement(ours, theirs):
    """Among the voxels that either folder's masks label, the share that both label alike."""
    same = labelled = 0
    for path in theirs.glob("*.nii.gz"):
        a, b = (np.asarray(nib.load(folder / path.name).dataobj) for folder in (ours, theirs))
        either = (a > 0) | (b > 0)
        assert either.any() and len(np.unique(b)) > 1, (
            "a mask without a contour would prove nothing"
        )
        same, labelled = same + (a == b)[either].sum(), labelled + either.sum()
    return same / labelled


def stretched(seed, shape, across=0):
    """A scene of any proportions, which with `across` lies in a margin of zeros."""
    picks = np.ix_(*(np.linspace(0, 15, size).round().astype(int) for size in shape))
    image, mask = (array[picks] for array in scene(seed))
    image = image + np.random.default_rng(seed).normal(0, 20, shape).astype(np.float32)
    return np.pad(image, across), np.pad(mask, across)
