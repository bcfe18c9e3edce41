"""Whole runs: the model folder, resuming, folds and lengths."""

import csv
import errno
import json
import logging
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import (
    CPU,
    dice,
    narrow,
    plain_dataset,
    raw_dataset,
    save,
    scene,
    settings_for,
    train_small,
)
from safetensors.torch import load_file

import ibunet
from ibunet import IbunetError, IbunetWarning, Volume
from ibunet.datasets.labels import LabelScheme
from ibunet.inference.model import Model
from ibunet.models.card import Postprocessing
from ibunet.models.folder import members
from ibunet.outputs import LOCK
from ibunet.recipes import PAPER, ROBUST
from ibunet.training import length, loop, room, trainee
from ibunet.training.length import default_steps, parse_duration, worth_compiling
from ibunet.training.step import Step
from ibunet.training.validation import choose_postprocessing

pytestmark = pytest.mark.filterwarnings("ignore:.*only background")

# Trains 12 steps and saves after each. It signals itself while its `when`-th checkpoint is half
# written.
RUN = """
import os, pathlib, sys, ibunet
from ibunet.training import loop, trainee
dataset, plan, out, number, when = sys.argv[1:]
loop._REPORT_SECONDS = loop.CHECKPOINT_SECONDS = loop._SAVES_APART = 0
write, saves = pathlib.Path.write_bytes, []
def interrupted(path, data):
    saves.append(path)
    if len(saves) == int(when):
        write(path, data[: len(data) // 2])
        os.kill(os.getpid(), int(number))
    write(path, data)
pathlib.Path.write_bytes = interrupted
trainee.draw_curve = lambda *_: None
ibunet.train(dataset, out, plan=plan, steps=12, device="cpu")
"""


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


class Stop(Exception):
    pass


def stop_in(task):
    def listener(progress):
        if progress.task == task and progress.done > 1:
            raise Stop

    return listener


@pytest.fixture
def saving_always(monkeypatch):
    for name in ("_REPORT_SECONDS", "CHECKPOINT_SECONDS", "_SAVES_APART"):
        monkeypatch.setattr(loop, name, 0)
    monkeypatch.setattr(trainee, "draw_curve", lambda *_: None)


def test_it_learns_and_writes_the_users_values(model_folder):
    image, reference = scene(99, values=(100, 2035))
    mask = ibunet.load(model_folder).predict(Volume(image, np.eye(4))).voxels
    assert np.unique(mask).tolist() == [0, 100, 2035]
    assert min(dice(mask == value, reference == value) for value in (100, 2035)) > 0.85


def test_the_folder_stands_alone(model_folder, dataset):
    files = {path.name for path in contents(model_folder)}
    assert files == {
        "model.json",
        "weights.safetensors",
        "learning-curve.png",
        "signatures.safetensors",
    }
    text = (model_folder / "model.json").read_text()
    card = json.loads(text)
    assert card["format_version"] == card["settings"]["plan"]["format_version"] == 1
    assert {"recipe", "labels", "seed"} <= card["settings"].keys()
    assert card["versions"]["ibunet"] == ibunet.__version__
    assert dataset.name not in text


@pytest.mark.parametrize("recipe", ["robust", "paper"])
def test_the_seed_decides_the_weights(dataset, tmp_path, recipe):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        torch.manual_seed(ord(name))
        train_small(dataset, tmp_path / name, seed=seed, recipe=recipe)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")


@pytest.mark.skipif(sys.platform == "win32", reason="there are no POSIX signals")
def test_killed_and_resumed_runs_end_with_the_same_weights(dataset, tmp_path):
    narrow(ibunet.plan(dataset)).write(tmp_path / "plan.json")

    def run(out, number=0, when=0):
        arguments = [dataset, tmp_path / "plan.json", tmp_path / out, int(number), when]
        return subprocess.run(
            [sys.executable, "-c", RUN, *map(str, arguments)], capture_output=True
        )

    assert run("alone").returncode == 0
    for number, steps in ((signal.SIGKILL, 2), (signal.SIGTERM, 5), (signal.SIGINT, 8)):
        assert run("stopped", number, when=3).returncode == -number
        assert len(load_file(tmp_path / "stopped/checkpoint.safetensors")["history"]) == steps
        with pytest.raises(IbunetError, match="not finished"):
            ibunet.load(tmp_path / "stopped")
    assert run("stopped").returncode == 0
    assert weights(tmp_path / "stopped") == weights(tmp_path / "alone")
    assert not list((tmp_path / "stopped").glob(".partial*"))


def test_a_full_disk_keeps_the_last_checkpoint(
    dataset, tmp_path, monkeypatch, saving_always, caplog
):
    train_small(dataset, tmp_path / "alone", steps=6, recipe="paper")
    write, saves = Path.write_bytes, []

    def filling(path, data):
        saves.append(path)
        write(path, data if len(saves) != 3 else data[:100])
        if len(saves) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(IbunetError, match="No space left"):
        train_small(dataset, tmp_path / "full", steps=6, recipe="paper")
    with caplog.at_level(logging.INFO, "ibunet"):
        train_small(dataset, tmp_path / "full", steps=6, recipe="paper", cache=tmp_path / "cache")
    assert "Resuming at step 2" in caplog.text
    assert weights(tmp_path / "full") == weights(tmp_path / "alone")


def test_nothing_is_overwritten(tmp_path):
    root, out = plain_dataset(tmp_path / "data"), tmp_path / "model"
    train_small(root, out)
    before = contents(tmp_path)
    train_small(root, out)
    for where, options, message in [
        (out, {"seed": 5}, r"another model.*seed \(0 there, 5 now\)"),
        (out, {"ib": False}, "another model.*network"),
        (root, {}, "already holds images, masks"),
        (root / "images/c0.nii.gz", {}, "is a file"),
    ]:
        with pytest.raises(IbunetError, match=message):
            train_small(root, where, **options)
    with FileLock(out / LOCK), pytest.raises(IbunetError, match="Another run"):
        train_small(root, out)
    assert contents(tmp_path) == before
    save(root / "masks/c0.nii.gz", np.roll(scene(0)[1], 1, axis=1))
    with pytest.raises(IbunetError, match=r"differs in .*data"):
        train_small(root, out)


def test_faults_stop_a_run_before_it_writes(tmp_path):
    root = plain_dataset(tmp_path / "data")
    save(root / "images/c1.nii.gz", np.full((16, 16, 16), np.nan))
    with pytest.raises(IbunetError, match=r"Case c1.*NaN"):
        ibunet.train(root, tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "too low"),
        ({"time": "1m"}, "Both steps and a time"),
        ({"recipe": "best"}, "robust or paper"),
        ({"folds": 1}, "cannot make 1 fold"),
        ({"device": "cuda:99"}, "not available"),
        ({"modality": "CT"}, "Both a plan and a modality"),
    ],
)
def test_senseless_options(dataset, tmp_path, options, message):
    with pytest.raises(IbunetError, match=message):
        train_small(dataset, tmp_path / "model", **options)


def test_a_plan_that_would_resample_past_the_limit(dataset, tmp_path):
    plan = narrow(ibunet.plan(dataset), spacing_mm=(0.001,) * 3)
    with pytest.raises(IbunetError, match=r"Case c0.*past the limit"):
        train_small(dataset, tmp_path / "model", plan=plan)
    train_small(dataset, tmp_path / "model")  # a run that learnt nothing does not hold the folder


def test_empty_cases_and_tiny_targets_train(tmp_path):
    root = plain_dataset(tmp_path / "data", 2)
    mask = np.zeros((16, 16, 16), np.uint8)
    save(root / "masks/c0.nii.gz", mask)
    mask[8, 8, 7:10] = 255
    save(root / "masks/c1.nii.gz", mask)
    with pytest.warns(IbunetWarning) as caught:
        model = train_small(root, tmp_path / "model", steps=8)
    assert "c0 has no foreground" in str(caught[0].message)
    assert model.labels.values == [255]


def test_regions_with_ignored_voxels_and_two_channels(tmp_path, quick_recipe):
    cases = [scene(seed) for seed in range(3)]
    for _, mask in cases:
        mask[:, ::3] = 3
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    root = raw_dataset(
        tmp_path / "data", cases, channels=("CT", "T2"), labels=labels, regions_class_order=[1, 2]
    )
    model = train_small(root, tmp_path / "model", steps=120, recipe=quick_recipe)
    image, reference = scene(99)
    mask = model.predict(Volume(np.stack([image, image]), np.eye(4))).voxels
    assert min(dice(mask == value, reference == value) for value in (1, 2)) > 0.8


def test_twins_keep_their_sides_even_under_a_plan_that_allows_flips(tmp_path, quick_recipe):
    def twins(seed):
        image, mask = (np.concatenate([half, half[::-1]]) for half in scene(seed, values=(1,)))
        mask[16:] *= 2
        return image, mask

    root = raw_dataset(tmp_path / "data", [twins(seed) for seed in range(3)])
    plan = narrow(ibunet.plan(root), one_sided=())
    model = train_small(root, tmp_path / "model", steps=150, recipe=quick_recipe, plan=plan)
    assert model.card.flip_axes == ()
    image, reference = twins(99)
    mask = model.predict(Volume(image[::-1], np.diag([-1, 1, 1, 1]))).voxels[::-1]
    assert min(dice(mask == value, reference == value) for value in (1, 2)) > 0.8


def test_a_diverging_run_stops_with_its_cause(dataset, tmp_path):
    wild = PAPER.model_copy(update={"learning_rate": 1e30})
    with pytest.raises(IbunetError, match=r"at step \d+ is not finite"):
        train_small(dataset, tmp_path / "model", recipe=wild, steps=10)
    assert not (tmp_path / "model/weights.safetensors").exists()


def test_a_network_that_finds_nothing_says_so(dataset, tmp_path, monkeypatch):
    create = Step._create_optimizer_state

    def blind(step):
        step.network.heads[0].bias.data[0] = 1000
        create(step)

    monkeypatch.setattr(Step, "_create_optimizer_state", blind)
    with pytest.warns(IbunetWarning, match="only background on its training"):
        model = train_small(dataset, tmp_path / "model")
    with pytest.warns(IbunetWarning, match=r"c0\.nii\.gz: the model predicts only background"):
        model.predict(dataset / "images/c0.nii.gz")


def test_folds(dataset, tmp_path, saving_always):
    options = {"folds": 2, "steps": 6}
    model = train_small(dataset, tmp_path / "alone", **options)
    with pytest.raises(Stop):
        train_small(dataset, tmp_path / "stopped", progress=stop_in("Fold 2 of 2"), **options)
    assert train_small(dataset, tmp_path / "stopped", **options).card == model.card
    assert weights(tmp_path / "stopped/fold-2") == weights(tmp_path / "alone/fold-2")

    singles = [
        Model(model.card, [m], CPU) for m in members(tmp_path / "alone", model.card.settings)
    ]
    for single, held_out in zip(singles, model.card.settings.folds, strict=True):
        ibunet.predict(single, dataset, tmp_path / "out-of-fold", cases=held_out)
    expected = ibunet.evaluate(tmp_path / "out-of-fold", dataset)
    assert model.card.validation.dice == pytest.approx(expected.mean.dice)
    rows = csv.DictReader((tmp_path / "alone/cross-validation.csv").read_text().splitlines())
    assert [float(row["dice"]) for row in rows] == [
        scores.dice for case in expected.cases.values() for scores in case.values()
    ]

    scan = dataset / "images/c0.nii.gz"
    a, b, both = (m.predict_probabilities(scan)[1].voxels for m in (*singles, model))
    assert np.allclose(both, np.sqrt(a * b) / np.sqrt(a * b).sum(0), atol=1e-5)


def test_folds_side_by_side_equal_folds_in_turn(dataset, tmp_path, monkeypatch, saving_always):
    options = {"folds": 3, "steps": 5}
    train_small(dataset, tmp_path / "in-turn", **options)
    with pytest.raises(Stop):  # so that one fold resumes beside others that begin
        train_small(dataset, tmp_path / "beside", progress=stop_in("Fold 1 of 3"), **options)
    monkeypatch.setattr("ibunet.training.lessons.networks_at_once", lambda *_: 3)
    reports = []
    train_small(dataset, tmp_path / "beside", progress=reports.append, **options)
    counts = [(r.done, r.total) for r in reports if r.task == "Fold 1, 2, 3 of 3"]
    assert counts[0][0] > 3 and counts[-1] == (15, 15)
    for fold in ("fold-1", "fold-2", "fold-3"):
        assert weights(tmp_path / "beside" / fold) == weights(tmp_path / "in-turn" / fold)


@pytest.mark.parametrize(
    ("reference", "predicted", "expected"),
    [
        ("11122000000", "11122000102", Postprocessing(foreground=True)),
        ("11100220022", "11100220022", Postprocessing()),
        ("1110000222022", "1110100222022", Postprocessing(labels=("1",))),
    ],
)
def test_the_largest_component_is_kept_only_where_it_helps(reference, predicted, expected):
    pair = [np.array([[list(row)]], np.uint8) for row in (predicted, reference)]
    assert choose_postprocessing(lambda: [pair], LabelScheme.of_values([1, 2]))[0] == expected


def test_a_timed_run_ends_on_time(dataset, tmp_path, monkeypatch, caplog):
    rates, take = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda s, n, rate: rates.append(rate) or take(s, n, rate))
    monkeypatch.setattr(loop, "perf_counter", lambda: len(rates) / 2)  # half a second per step
    with caplog.at_level(logging.INFO, "ibunet"):
        train_small(dataset, tmp_path / "model", steps=None, time="40s", folds=2)
    assert len(rates) == 80
    assert rates[39] < 0.05 * max(rates)
    assert "Fold 1 of 2: 40 steps; expect about 0:00:38 more" in caplog.text


def test_default_lengths(dataset, monkeypatch):
    survey, cuda = ibunet.check(dataset), torch.device("cuda")
    small = narrow(ibunet.plan(dataset), patch_size=(32, 56, 40), median_shape=(32, 52, 37))
    large = narrow(small, patch_size=(128,) * 3, median_shape=(256, 256, 512))
    assert [default_steps(ROBUST, small, cases, cuda) for cases in (2, 8, 24)] == [3000, 3000, 9000]
    assert [default_steps(ROBUST, large, 8, device) for device in (cuda, CPU)] == [12_000, 300]
    assert default_steps(PAPER, small, 8, CPU) == 250_000
    settings = settings_for(survey, patch_size=(128,) * 3)
    long = settings.model_copy(update={"steps": 12_000})
    for triton in (False, True):
        monkeypatch.setattr(length, "has_triton", lambda _, answer=triton: answer)
        assert [worth_compiling(each, cuda) for each in (settings, long)] == [False, not triton]


@pytest.mark.parametrize(("gibibytes", "expected"), [(80, [8, 2]), (8, [3, 1]), (1, [1, 1])])
def test_as_many_folds_train_at_once_as_help_and_fit(dataset, monkeypatch, gibibytes, expected):
    monkeypatch.setattr(room, "free_bytes", lambda _: gibibytes * 2**30)
    plans = [narrow(ibunet.plan(dataset), patch_size=(side,) * 3) for side in (40, 128)]
    assert [room.networks_at_once(plan, torch.device("cuda")) for plan in plans] == expected
    assert room.networks_at_once(plans[0], CPU) == 1


def test_the_schedule():
    assert ROBUST.rate(0, 1000) == pytest.approx(0.01 / 25)
    assert ROBUST.rate(500, 1000) == pytest.approx(0.01 * 0.5**0.9)
    assert PAPER.rate(0, 1000) == 0.01


def test_durations():
    assert [*map(parse_duration, ["90s", "30m", "1.5h", "1h 30 min"])] == [90, 1800, 5400, 5400]
    for text in ("30", "0m", "-1h", "soon", "1,5h"):
        with pytest.raises(IbunetError, match="not a duration"):
            parse_duration(text)


@pytest.mark.parametrize("damage", ["pickle", "truncated", "missing", "other plan", "newer"])
def test_damaged_models_are_refused(model_folder, tmp_path, damage):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    file, card = folder / "weights.safetensors", json.loads((folder / "model.json").read_text())

    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    if damage == "pickle":
        torch.save(Payload(), file)
    elif damage == "truncated":
        file.write_bytes(file.read_bytes()[:-10])
    elif damage == "missing":
        file.unlink()
    elif damage == "other plan":
        card["settings"]["plan"]["widths"][0] = 4
    else:
        card["format_version"] = 2
    (folder / "model.json").write_text(json.dumps(card))
    with pytest.raises(IbunetError, match=r"damaged|does not fit|newer ibunet"):
        ibunet.load(folder)
    assert not (tmp_path / "executed").exists()
