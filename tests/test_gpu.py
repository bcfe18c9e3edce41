"""The CUDA path against the plain one."""

import numpy as np
import pytest
import torch
from helpers import PUBLIC, dice, make_step, needs_public_data, scene, train_small
from matplotlib.image import imread

import ibunet
from ibunet.networks.build import BACKBONES
from ibunet.planning.plan import NnunetReading
from ibunet.recipes import RECIPES, ROBUST

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("streamed", [False, True])
def test_the_graph_replays_the_plain_step(dataset, tmp_path, recipe, streamed):
    cache = tmp_path if streamed else None
    plain, fast = (make_step(dataset, recipe, CUDA, cache) for _ in range(2))
    fast.accelerate(compiled=False)
    assert fast.graph is not None
    torch.testing.assert_close(fast.state(), plain.state(), atol=0, rtol=0)
    rates = [0, 1e-3, 2e-3, 0, 1e-3, 1e-3]
    a, b = (torch.stack([step(n, r) for n, r in enumerate(rates)]).cpu() for step in (plain, fast))
    assert len(b[:, 3].unique()) > 3  # each replay draws new patches…
    torch.testing.assert_close(a[:, 3], b[:, 3], atol=5, rtol=0)  # …the same as the plain step's
    torch.testing.assert_close(a[:, 0], b[:, 0], atol=0.05, rtol=0)
    before = fast.network.heads[0].weight.clone()
    fast(6, 0)
    assert torch.equal(fast.network.heads[0].weight, before)
    fast(7, 1e-2)
    assert not torch.equal(fast.network.heads[0].weight, before)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_is_captured(dataset, backbone):
    plain, fast = (make_step(dataset, device=CUDA, backbone=backbone) for _ in range(2))
    fast.accelerate(compiled=False)
    assert fast.graph is not None
    a, b = ([float(step(n, 1e-3)[0]) for n in range(4)] for step in (plain, fast))
    assert a == pytest.approx(b, abs=0.05)


@pytest.mark.parametrize("streamed", [False, True])
def test_patches_made_ahead_are_those_of_their_step(dataset, tmp_path, streamed):
    plain, fast = (
        make_step(dataset, device=CUDA, cache=tmp_path if streamed else None) for _ in range(2)
    )
    fast.accelerate(compiled=False)
    numbers = [0, 1, 2, 7, 8, 3, 3]
    ahead = [fast.patches(number) for number in numbers]
    torch.testing.assert_close(
        ahead, [plain.patches(number) for number in numbers], atol=1e-4, rtol=0
    )


def test_folds_side_by_side_learn_as_they_do_in_turn(dataset, tmp_path, monkeypatch):
    gentle = ROBUST.model_copy(update={"optimizer": "adamw", "learning_rate": 2e-3})
    options = {"device": "cuda", "steps": 20, "folds": 3, "recipe": gentle}
    beside = train_small(dataset, tmp_path / "beside", **options)
    monkeypatch.setattr("ibunet.training.lessons.networks_at_once", lambda *_: 1)
    in_turn = train_small(dataset, tmp_path / "in-turn", **options)
    a, b = (
        torch.stack([torch.cat([p.flatten() for p in n.parameters()]) for n in model.networks])
        for model in (beside, in_turn)
    )
    assert (a - b).abs().mean() < 1e-3  # a twentieth of what 20 steps can move a weight


def test_a_studys_runs_share_the_card(dataset, tmp_path):
    models = '[[models]]\nname = "a"\n[[models]]\nname = "b"\nib = false\n'
    (tmp_path / "s.toml").write_text(f"dataset = '{dataset}'\nsplit.folds = 2\n{models}")
    assert all(run.seconds > 0 for run in ibunet.plan_study(tmp_path / "s.toml", steps=100))
    reports = []
    rows = ibunet.study(
        tmp_path / "s.toml", tmp_path / "out", steps=100, progress=reports.append
    ).rows
    assert max(report.total for report in reports if report.task == "Training") > 100
    assert all(row.scores["dice"].mean > 0.8 for row in rows)


def test_explain(dataset, model_folder, tmp_path):
    scan = dataset / "images/c0.nii.gz"
    a, b = (ibunet.explain(model_folder, scan, tmp_path / d, device=d) for d in ("cpu", "cuda"))
    assert np.abs(imread(a["kernel"]) - imread(b["kernel"])).max() == 0
    assert np.abs(imread(a["responses"]) - imread(b["responses"])).mean() < 0.02


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_the_step_never_synchronises(dataset, recipe):
    step = make_step(dataset, recipe, CUDA)
    step(0, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step(1, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


def test_a_model_from_the_gpu_predicts_alike_on_both(dataset, tmp_path, quick_recipe):
    on_gpu = train_small(dataset, tmp_path, device="cuda", steps=150, recipe=quick_recipe, folds=2)
    image, reference = scene(99, (30, 21, 18))
    scan = ibunet.Volume(image, np.diag([0.9, 1.1, 1, 1]))
    a, b = (model.predict(scan).voxels for model in (on_gpu, ibunet.load(tmp_path, device="cpu")))
    assert np.mean(a == b) > 0.995
    assert dice(a > 0, reference > 0) > 0.8


@needs_public_data
def test_hippocampus_accuracy(tmp_path):
    root = PUBLIC / "msd-hippocampus"
    model = ibunet.train(root, tmp_path / "model", cases=root / "splits/train8a.txt", steps=3000)
    ibunet.predict(model, root, tmp_path / "out", cases=root / "splits/test.txt")
    assert (
        ibunet.evaluate(tmp_path / "out", root, cases=root / "splits/test.txt").mean.dice >= 0.855
    )


def test_confidence_is_the_cpus(model_folder, dataset):
    scan = dataset / "images/c0.nii.gz"
    card, host = (ibunet.load(model_folder, device=name).assess(scan) for name in ("cuda", "cpu"))
    assert card.confidence == pytest.approx(host.confidence, abs=0.02)


def test_jobs_on_a_card_and_an_imported_models_float16(dataset, model_folder, tmp_path):
    model = train_small(dataset, tmp_path / "folds", folds=2, device="cuda:0,cuda:0")
    assert model.card.validation

    masks = []
    for device in ("cpu", "cuda"):
        model = ibunet.load(model_folder, device=device)
        model.plan = model.plan.model_copy(update={"nnunet": NnunetReading(as_stored=False)})
        masks.append(model.predict(dataset / "images/c0.nii.gz").voxels)
    assert (masks[0] == masks[1])[masks[0] > 0].mean() > 0.995
