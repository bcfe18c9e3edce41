"""The loss, the sampler and the training step."""

import copy
import logging
import platform
import shutil

import numpy as np
import psutil
import pytest
import torch
from helpers import CPU, LAST, make_step, plain_dataset, raw_dataset, save, scene, settings_for
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ibunet
from ibunet import devices
from ibunet.datasets.labels import Label, LabelScheme
from ibunet.networks.build import BACKBONES
from ibunet.recipes import PAPER, RECIPES, ROBUST
from ibunet.training.data import TrainingData
from ibunet.training.feeds import Resident, ResidentFeed, StreamedFeed
from ibunet.training.loss import Loss
from ibunet.training.optimizers import Muon, orthogonalised
from ibunet.training.prepared import prepare
from ibunet.training.step import Step

each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
ADAMW = ROBUST.model_copy(update={"optimizer": "adamw"})
STILL = PAPER.model_copy(
    update={
        "effects": (),
        "warp": PAPER.warp.model_copy(
            update={"flips": "", "rotation_probability": 0, "scale_probability": 0}
        ),
    }
)


class Recorder(TorchDispatchMode):
    """The operations that ran, and the devices of the arrays that they read."""

    def __init__(self):
        super().__init__()
        self.names, self.devices = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__.partition(".")[0])
        self.devices |= {t.device.type for t in tree_leaves(args) if torch.is_tensor(t) and t.ndim}
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("ignore", [None, 3])
@pytest.mark.parametrize("batch_dice", [False, True])
def test_loss_equals_nnunets(regions, ignore, batch_dice):
    torch.manual_seed(0)
    first = Label(name="a", values=(1, 2) if regions else (1,), written=1)
    second = Label(name="b", values=(2,), written=2)
    labels = LabelScheme(labels=(first, second), regions=regions, ignore=ignore)
    codes = torch.randint(-1, 4 if ignore else 3, (2, 4, 8, 8), dtype=torch.int16)
    logits = [
        torch.randn(2, labels.outputs, *s, requires_grad=True)
        for s in [(4, 8, 8), (4, 4, 4), (2, 2, 2)]
    ]

    target = codes.clamp(min=0)[:, None].float()
    dice = {"batch_dice": batch_dice, "smooth": 1e-5, "do_bg": regions, "ddp": False}
    if regions:
        parts = [(target == 1) | (target == 2), target == 2, *([target == 3] if ignore else [])]
        target = torch.cat(parts, 1).float()
        term = DC_and_BCE_loss({}, dice, use_ignore_label=bool(ignore))
    else:
        term = DC_and_CE_loss(dice, {}, ignore_label=ignore, dice_class=MemoryEfficientSoftDiceLoss)
    targets = [F.interpolate(target, level.shape[2:], mode="nearest-exact") for level in logits]
    theirs = DeepSupervisionWrapper(term, [4 / 7, 2 / 7, 1 / 7])(logits, targets)
    ours = Loss(labels, batch_dice)(logits, codes)[0]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits)
    )


def test_overlap_counts_labelled_voxels():
    codes = torch.tensor([0, 1, 1, 2, 2, 3]).view(1, 1, 1, -1)
    logits = F.one_hot(torch.tensor([0, 1, 0, 1, 2, 2])).T.view(1, 3, 1, 1, -1).float()
    labels = LabelScheme.of_values([1, 2]).model_copy(update={"ignore": 3})
    assert Loss(labels, False)([logits], codes)[1].tolist() == [2, 3, 4]


def test_a_third_of_the_batch_is_centred_on_a_label(tmp_path):
    image, mask = scene(0, (60, 60, 60))
    mask[:] = 0
    mask[20:26, 20:26, 20:26], mask[40, 41, 42] = 1, 2
    step = make_step(raw_dataset(tmp_path, [(image, mask)]), STILL, **small(9))
    centres = torch.stack([step.patches(number)[1][:, 4, 4, 4] for number in range(60)])
    assert (centres[:, 6:] > 0).all()
    assert 0.35 < (centres[:, 6:] == 2).float().mean() < 0.65  # labels weigh the same
    assert (centres[:, :6] > 0).float().mean() < 0.05


def small(batch):
    stages = {"strides": ((1, 1, 1), (2, 2, 2)), "kernels": ((3, 3, 3),) * 2, "widths": (4, 4)}
    return {"patch_size": (8, 8, 8), "batch_size": batch, **stages}


def test_free_patches_avoid_unannotated_parts(tmp_path):
    image, mask = scene(0, (40, 40, 40))
    mask[:15], mask[25:] = 3, 3
    labels = {"background": 0, "a": 1, "b": 2, "ignore": 3}
    step = make_step(raw_dataset(tmp_path, [(image, mask)], labels=labels), STILL, **small(6))
    centres = torch.stack([step.patches(number)[1][:, 4, 4, 4] for number in range(30)])
    assert set(centres.flatten().tolist()) == {0, 1, 2}


def test_an_unaugmented_free_patch_is_the_scan_and_held_out_cases_never_come(dataset):
    step = make_step(dataset, STILL, held_out=["c0", "c1", "c3"])
    image = scene(2)[0].T
    for number in range(8):
        assert np.allclose(
            step.patches(number)[0][0, 0], (image - image.mean()) / image.std(), atol=1e-4
        )


def test_images_and_labels_move_together(dataset):
    step = make_step(dataset, ROBUST.model_copy(update={"effects": ()}), batch_size=16)
    images, codes = step.patches(0)
    means = [images[:, 0][codes == code].mean() for code in range(3)]
    nearest = torch.stack([(images[:, 0] - mean).abs() for mean in means]).argmin(0)
    assert (nearest == codes)[codes >= 0].float().mean() > 0.95


@each_recipe
def test_streamed_patches_equal_resident_ones(tmp_path, recipe):
    cases = [
        scene(seed, shape) for seed, shape in enumerate([(50, 44, 60), (7, 30, 16), (20, 20, 20)])
    ]
    root = raw_dataset(tmp_path / "data", cases, channels=("T2", "CT"))
    steps = [
        make_step(root, recipe, cache=cache, **small(3)) for cache in (None, tmp_path / "cache")
    ]
    assert [type(step.patches.feed) for step in steps] == [ResidentFeed, StreamedFeed]
    for number in [*range(25), 3]:
        torch.testing.assert_close(*(step.patches(number) for step in steps), atol=0, rtol=0)


def test_data_that_does_not_fit_is_streamed(dataset, tmp_path, monkeypatch):
    survey = ibunet.check(dataset)
    arguments = {"cache": None, "spill": tmp_path / "spill", "progress": lambda _: None}
    assert TrainingData(survey.cases, settings_for(survey), CPU, **arguments).cache is None
    assert not (tmp_path / "spill").exists()
    monkeypatch.setattr("ibunet.training.data.free_bytes", lambda _: 10_000)
    assert isinstance(
        TrainingData(survey.cases, settings_for(survey), CPU, **arguments).feed(()), StreamedFeed
    )


def test_the_cache_is_reused_and_rebuilds_itself(tmp_path):
    root, cache = plain_dataset(tmp_path / "data", 1), tmp_path / "cache"
    first = make_step(root, STILL, cache=cache).patches(0)
    stamps = {path: path.stat().st_mtime_ns for path in cache.glob("*.npy")}
    make_step(root, STILL, cache=cache)
    assert stamps == {path: path.stat().st_mtime_ns for path in cache.glob("*.npy")}
    for path in stamps:
        cut = path.read_bytes()[:-50]
        path.unlink()  # an earlier feed may still be reading ahead in its map of this file
        path.write_bytes(cut)
        torch.testing.assert_close(make_step(root, STILL, cache=cache).patches(0), first)
    edited = np.roll(scene(0)[1], 2, axis=1)
    save(root / "masks/c0.nii.gz", edited)
    assert np.array_equal(make_step(root, STILL, cache=cache).patches(0)[1][0], edited.T)


each_step = pytest.mark.parametrize(
    ("recipe", "backbone"), [(PAPER, "nnunet"), *((ROBUST, name) for name in BACKBONES)]
)


@each_step
def test_the_step_never_asks_the_host(dataset, recipe, backbone):
    step = make_step(dataset, recipe, backbone=backbone)
    with Recorder() as recorder:
        step(0, 0.01)
    assert "convolution_backward" in recorder.names
    assert not recorder.names & {"_local_scalar_dense", "nonzero", "lift_fresh", "masked_select"}


@each_step
def test_the_step_runs_on_a_device_that_has_no_values(dataset, recipe, backbone, monkeypatch):
    """Meta tensors fail at any read-back or value-dependent shape, as a graph's capture would."""
    survey, meta = ibunet.check(dataset), torch.device("meta")
    settings = settings_for(survey, recipe, backbone, mask_normalization=True)
    cases = [prepare(s.case, settings.plan, settings.labels, CPU) for s in survey.cases]
    monkeypatch.setattr("ibunet.transforms.draws.Generator", lambda _: torch.Generator())
    monkeypatch.setattr(Step, "_create_optimizer_state", lambda _: None)
    step = Step(settings, ResidentFeed(settings, Resident(cases, meta), range(4)), meta, 0)
    with Recorder() as recorder:
        step.forward(*step.patches(0))[0].backward()
    assert recorder.devices == {"meta"}


def test_adam_moves_a_transformers_layers_at_a_hundredth_of_the_rate(dataset, small_transformer):
    step = make_step(dataset, ADAMW, backbone="transunet")
    before = copy.deepcopy(step.network.state_dict())
    step(0, 0.01)
    for name, parameter in step.network.named_parameters():
        slow = ".layers.0." in name or ".layers.1." in name
        moved = float((parameter.detach() - before[name]).abs().max())
        assert moved == pytest.approx(1e-4 if slow else 1e-2, rel=0.2), name


@pytest.mark.parametrize("recipe", [PAPER, ADAMW])
def test_the_fused_update_is_the_plain_optimisers(dataset, recipe):
    step = make_step(dataset, recipe)
    twin = copy.deepcopy(step.network)
    common = {"lr": 0.01, "weight_decay": recipe.weight_decay}
    if recipe is PAPER:
        plain = torch.optim.SGD(twin.parameters(), momentum=0.99, nesterov=True, **common)
    else:
        plain = torch.optim.AdamW(twin.parameters(), betas=(0.9, 0.99), **common)
    for number in range(3):
        step(number, 0.01)
        for ours, theirs in zip(step.network.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        plain.step()
    torch.testing.assert_close(step.network.state_dict(), twin.state_dict())


def newton_schulz(matrix):
    """As Muon's authors give it, in float64."""
    x = matrix.double() / matrix.double().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.float()


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 2e-3), (True, 0.08)])
def test_muon_takes_the_published_step(bfloat16, tolerance):
    torch.manual_seed(0)
    shapes = [(8, 8, 3, 3, 3), (8, 16, 1, 3, 3), (24, 8, 1, 1, 1), (16, 8, 2, 2, 2)]
    weights = [torch.randn(shape).to(memory_format=LAST) for shape in shapes]
    muon = Muon({"params": weights, "lr": torch.tensor(0.1)}, 0.9, 0.5, bfloat16)
    means = [0] * len(weights)
    for _ in range(2):
        before = [weight.clone() for weight in weights]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        muon.step()
        for at, (weight, old) in enumerate(zip(weights, before, strict=True)):
            means[at] = 0.9 * means[at] + weight.grad
            expected = newton_schulz((weight.grad + 0.9 * means[at]).flatten(1))
            taken = (0.95 * old - weight).flatten(1) / 0.1
            assert (taken - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("rank", [0, 1, 3, 256])
def test_orthogonalising_stays_bounded_at_any_rank(rank):
    torch.manual_seed(0)
    matrix = torch.randn(1, 6912, rank) @ torch.randn(1, rank, 256)
    values = torch.linalg.svdvals(orthogonalised(matrix))[0]
    assert values.max() < 1.25 and (values > 0.6).sum() >= min(rank, 200)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_parameter_has_one_optimiser(dataset, backbone, small_transformer):
    step = make_step(dataset, backbone=backbone)
    adam, muon = ([p for g in each.param_groups for p in g["params"]] for each in step.optimizers)
    assert sorted(map(id, adam + muon)) == sorted(map(id, step.network.parameters()))
    assert {id(head.weight) for head in step.network.head_convolutions()} <= set(map(id, adam))


def test_bfloat16_stays_close_to_float32(dataset, monkeypatch):
    losses = []
    for bfloat16 in (False, True):
        monkeypatch.setattr(devices, "has_bfloat16", lambda _, answer=bfloat16: answer)
        step = make_step(dataset)
        losses.append([float(step(number, 1e-3)[0]) for number in range(2)])
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], abs=0.03)


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_the_compiled_step_equals_the_plain_one(dataset, caplog):
    plain, compiled = (make_step(dataset, PAPER, **small(2)) for _ in range(2))
    with caplog.at_level(logging.INFO, "ibunet"):
        compiled.accelerate(compiled=True)
    assert "uncompiled" not in caplog.text
    for number in range(3):
        assert float(compiled(number, 0.01)[0]) == pytest.approx(
            float(plain(number, 0.01)[0]), abs=0.02
        )


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_freed_memory_is_kept_only_while_working():
    size, resident = 2**28, lambda: psutil.Process().memory_info().rss
    with devices.working_on(CPU):  # hands back what earlier tests freed
        pass
    before = resident()
    with devices.working_on(CPU):
        torch.ones(size, dtype=torch.uint8)
        with devices.working_on(CPU):
            pass
        assert resident() - before > size / 2
    assert resident() - before < size / 2


def test_freed_memory_is_not_kept_without_room(monkeypatch):
    monkeypatch.setattr(devices, "reusing_memory", lambda: pytest.fail("it is kept"))
    with devices.working_on(CPU, devices.free_bytes(CPU)):
        pass


def test_without_a_compiler_it_runs_plainly(dataset, caplog):
    plain, other = (make_step(dataset, **small(3)) for _ in range(2))
    with (
        caplog.at_level(logging.INFO, "ibunet"),
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}),
    ):
        other.accelerate(compiled=True)
    assert "Running uncompiled" in caplog.text
    assert torch.equal(other(0, 0.01), plain(0, 0.01))
