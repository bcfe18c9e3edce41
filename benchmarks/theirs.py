"""The work as `nnunetv2` and MONAI do it. Each function fills in a `Turn`."""

import json
import os

import numpy as np
import torch
from inputs import RAW, mask_pair, scans_to_predict


def prepare(turn):
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    cores = len(os.sched_getaffinity(0))
    with turn.timing():
        api.extract_fingerprints([1], num_processes=min(8, cores), show_progress_bar=False)
        api.plan_experiments([1])
        api.preprocess([1], "nnUNetPlans", ["3d_fullres"], [min(4, cores)], show_progress_bar=False)


def make_trainer(turn, fold, batch_size=None):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    if turn.device == "cuda":  # as its commands do
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
    plans = json.loads((turn.root / "preprocessed" / RAW.name / "nnUNetPlans.json").read_text())
    plan = plans["configurations"]["3d_fullres"]
    plan["batch_size"] = batch_size or plan["batch_size"]
    network = plan["architecture"]["arch_kwargs"]
    turn.plan = [
        plan["batch_size"],
        plan["patch_size"],
        network["strides"],
        network["kernel_sizes"],
    ]
    descriptor = json.loads((turn.root / RAW / "dataset.json").read_text())
    plans["continue_training"] = False
    return nnUNetTrainer(plans, "3d_fullres", fold, descriptor, torch.device(turn.device))


def step(turn, batch_size=None):
    trainer = make_trainer(turn, "all", batch_size)
    trainer.on_train_start()
    trainer.train_step(next(trainer.dataloader_train))
    turn.ready()
    turn.time_steps(lambda: trainer.train_step(next(trainer.dataloader_train)))
    trainer.on_train_end()


def folds(turn, steps):
    """In one process, which spares it four start-ups, and already preprocessed."""
    with turn.timing():
        for fold in range(5):
            trainer = make_trainer(turn, fold)
            trainer.num_iterations_per_epoch = min(steps, 250)
            trainer.num_val_iterations_per_epoch = max(1, trainer.num_iterations_per_epoch // 5)
            trainer.num_epochs = steps // trainer.num_iterations_per_epoch
            trainer.run_training()
            trainer.perform_actual_validation()


def make_predictor(trainer, network):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    plans, plan = trainer.plans_manager, trainer.configuration_manager
    predictor = nnUNetPredictor(device=trainer.device, allow_tqdm=False)
    predictor.manual_initialization(
        network, plans, plan, [network.state_dict()], trainer.dataset_json, "", (0, 1, 2)
    )
    return predictor


def predict(turn):
    """In this process: its workers would cost it more than they save on a few scans."""
    trainer = make_trainer(turn, "all")
    plans, plan = trainer.plans_manager, trainer.configuration_manager
    channels, outputs = (
        len(trainer.dataset_json["channel_names"]),
        len(trainer.dataset_json["labels"]),
    )
    network = trainer.build_network_architecture(plans, plan, channels, outputs, False)
    os.environ["nnUNet_compile"] = str(turn.device == "cuda")  # noqa: SIM112
    predictor = make_predictor(trainer, network)
    turn.time_scans(predictor.predict_from_files_sequential, scans_to_predict(turn.root))


def scores(turn, path):
    from monai import metrics

    predicted, reference, spacing = mask_pair(path)
    values, options = np.unique(reference)[1:], {"include_background": True, "spacing": [*spacing]}
    with turn.timing():
        for value in values:
            pair = [torch.from_numpy(mask == value)[None, None] for mask in (predicted, reference)]
            metrics.compute_dice(*pair)
            metrics.compute_surface_dice(*pair, [1.0], **options)
            metrics.compute_hausdorff_distance(*pair, percentile=95, **options)
            metrics.compute_hausdorff_distance(*pair, **options)
