"""The work as ibunet does it, with the on/off block. Each function fills in a `Turn`."""

import contextlib
import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch
from inputs import RAW, mask_pair, scans_to_predict

import ibunet
from ibunet.datasets.labels import LabelScheme
from ibunet.devices import pick_device, working_on
from ibunet.metrics.results import score_case
from ibunet.models.card import Settings
from ibunet.networks.settings import NetworkSettings
from ibunet.planning.planner import make_plan
from ibunet.progress import quiet
from ibunet.recipes import ROBUST
from ibunet.training.data import TrainingData
from ibunet.training.step import Step


def settings_for(survey, plan, **network):
    """Those of a run that is only timed."""
    return Settings(
        plan=plan,
        labels=survey.labels,
        network=NetworkSettings(**network),
        recipe=ROBUST,
        seed=0,
        steps=1,
        seconds=None,
        cases=(),
        folds=(),
        data="",
    )


def feed(survey, settings, device, cache=None):
    """Of all cases."""
    return TrainingData(
        survey.cases, settings, device, cache=cache, spill=None, progress=quiet
    ).feed(())


def _tell(turn, plan):
    agreed = [plan.batch_size, plan.patch_size, plan.strides, plan.kernels]
    turn.plan = json.loads(json.dumps(agreed))


def prepare(turn):
    """Into files, as nnU-Net does."""
    device = pick_device(turn.device)
    with tempfile.TemporaryDirectory() as cache, turn.timing():
        survey = ibunet.check(turn.root / RAW)
        feed(survey, settings_for(survey, make_plan(survey)), device, Path(cache))


@contextlib.contextmanager
def stepping(turn, batch_size=None, cache=None):
    """A function that takes the next step."""
    device, survey = pick_device(turn.device), ibunet.check(turn.root / RAW)
    plan, numbers = make_plan(survey), itertools.count()
    plan = plan.model_copy(update={"batch_size": batch_size or plan.batch_size})
    _tell(turn, plan)
    settings = settings_for(survey, plan)
    with working_on(device):
        step = Step(settings, feed(survey, settings, device, cache), device, seed=0)
        step.accelerate(compiled=False)
        yield lambda: step(next(numbers), 1e-3)


def step(turn, cores=None, **options):
    if cores:
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, sorted(os.sched_getaffinity(0))[:cores])
        torch.set_num_threads(cores)
    with stepping(turn, **options) as take_step:
        take_step()
        turn.ready()
        turn.time_steps(take_step)


def folds(turn, steps):
    """With checking, planning and preprocessing."""
    with tempfile.TemporaryDirectory() as out, turn.timing():
        options = {"recipe": "paper", "steps": steps, "folds": 5, "device": turn.device}
        _tell(turn, ibunet.train(turn.root / RAW, out, **options).plan)


def model(turn):
    """Make the model that `predict` uses: hardly trained, like nnU-Net's, and with 8 flips."""
    trained = ibunet.train(
        turn.root / RAW, turn.root / "model", recipe="paper", steps=1, device=turn.device
    )
    trained.card.model_copy(update={"flip_axes": (0, 1, 2)}).write(turn.root / "model/model.json")


def predict(turn):
    loaded = ibunet.load(turn.root / "model", device=turn.device)
    _tell(turn, loaded.plan)
    turn.time_scans(
        lambda scans, out: ibunet.predict(loaded, [*itertools.chain(*scans)], out),
        scans_to_predict(turn.root),
    )


def scores(turn, path):
    predicted, reference, spacing = mask_pair(path)
    labels = LabelScheme.of_values(np.unique(reference)[1:].tolist())
    with turn.timing():
        score_case(predicted, reference, labels, spacing, 1.0)
