"""Every backbone under every setting of the block, on isotropic scans and on thick slices."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import CPU, make_network, make_step, narrow, raw_dataset, scene, train_small

import ibunet
from ibunet import IbunetError, OnOff
from ibunet.networks.build import BACKBONES, build
from ibunet.networks.settings import NetworkSettings
from ibunet.nn import CenterSurround
from ibunet.planning.plan import slice_axis
from ibunet.training import lessons

pytestmark = [
    pytest.mark.usefixtures("small_transformer"),
    pytest.mark.filterwarnings("ignore:.*only background"),
]
SETTINGS = {
    "none": False,
    "paper": True,
    "3": OnOff(size=3),
    "7": OnOff(size=7),
    "9": OnOff(size=9),
    "poster": OnOff(ratio=3 / 5),
    "radius": OnOff(radius=1.5),
    "cylindrical": OnOff(shape="cylindrical"),
    "encoder": OnOff(placement="encoder"),
    "symmetric": OnOff(placement="symmetric"),
    "after": OnOff(response="after-pooling"),
    "learnable": OnOff(learnable=True),
    "together": OnOff(size=3, placement="encoder", response="after-pooling", learnable=True),
}


@pytest.fixture(scope="module", params=["isotropic", "thick"])
def planned(request, tmp_path_factory):
    """A dataset, its thin plan and a scan. The thick slices have two channels."""
    thick = request.param == "thick"
    shape, affine = ((24, 16, 8), np.diag([1, 1, 4, 1])) if thick else ((16, 16, 16), np.eye(4))
    root = raw_dataset(
        tmp_path_factory.mktemp(request.param),
        [scene(seed, shape) for seed in range(2)],
        channels=("T1", "T2")[: 1 + thick],
        affines=[affine] * 2,
    )
    plan = narrow(ibunet.plan(root))
    assert (plan.strides[1], plan.kernels[0][0]) == (((1, 2, 2), 1) if thick else ((2, 2, 2), 3))
    return root, plan, sorted((root / "imagesTr").glob("c0_*"))


def blocks(network):
    return {n: m for n, m in network.named_modules() if isinstance(m, CenterSurround)}


@pytest.mark.parametrize("ib", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("backbone", BACKBONES)
def test_it_trains_and_predicts_the_same_after_loading(
    backbone, ib, planned, tmp_path, monkeypatch
):
    dataset, plan, scan = planned
    steps, step = [], lessons.Step
    monkeypatch.setattr(lessons, "Step", lambda *given: steps.append(step(*given)) or steps[-1])
    monkeypatch.setattr(
        "ibunet.training.trainee.draw_curve", lambda *_: None
    )  # it takes the longest
    ibunet.train(dataset, tmp_path, backbone=backbone, ib=ib, plan=plan, steps=2, device="cpu")
    trained, model = steps[0].network, ibunet.load(tmp_path, device="cpu")
    settings = NetworkSettings(backbone=backbone, ib=ib)
    assert model.card.settings.network == settings

    assert [name for name, p in trained.named_parameters() if not p.grad.any()] == []

    assert bool(blocks(trained)) == bool(ib)
    for layer in blocks(trained).values():
        start = CenterSurround(settings.ib).kernel
        assert torch.equal(layer.kernel, start) != settings.ib.learnable

    plain = build(plan, 3, NetworkSettings(backbone=backbone, ib=False))
    sizes = [{name: p.numel() for name, p in n.named_parameters()} for n in (trained, plain)]
    learnt = [f"{name}.kernel" for name in blocks(trained) if settings.ib.learnable]
    assert set(sizes[0]) == {*sizes[1], *learnt}
    assert all(sizes[0][name] <= size for name, size in sizes[1].items())

    loaded = model.predict_probabilities(scan, flips=False)[1].voxels
    model.networks = [trained.eval()]
    assert np.array_equal(loaded, model.predict_probabilities(scan, flips=False)[1].voxels)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_each_setting_changes_what_the_network_computes(backbone):
    x = torch.randn(1, 1, 6, 16, 24, generator=torch.Generator().manual_seed(0))
    outputs = {name: make_network(backbone, ib=ib).eval()(x) for name, ib in SETTINGS.items()}
    assert torch.equal(outputs.pop("learnable"), outputs["paper"])
    assert len({float(y.detach().sum()) for y in outputs.values()}) == len(outputs)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize(
    ("placement", "stages"),
    [
        ("second", ["encoder.1"]),
        ("encoder", ["encoder.0", "encoder.1", "encoder.2", "encoder.3"]),
        ("symmetric", ["encoder.1", "decoder.1"]),
    ],
)
def test_placement(backbone, placement, stages):
    network = make_network(backbone, ib=OnOff(placement=placement))
    assert [name[:9] for name in blocks(network)] == stages


@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_seed_alone_decides_a_step(backbone, dataset):
    states = []
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        step = make_step(dataset, device=CPU, backbone=backbone)
        step(0, 1e-2)
        states.append(step.state())
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("spacing_mm", "axis"),
    [((1, 1, 1), 0), ((1, 1, 1.001), 0), ((4, 1, 1), 0), ((0.8, 0.8, 3), 2), ((5.5, 5.5, 3.3), 2)],
)
def test_the_cylinder_runs_across_the_slices(spacing_mm, axis):
    assert slice_axis(spacing_mm) == axis
    network = ibunet.build_network(
        in_channels=1,
        num_classes=2,
        patch_size=(12, 12, 12),
        spacing_mm=spacing_mm,
        ib=OnOff(shape="cylindrical"),
    )
    assert not blocks(network).popitem()[1].kernel.diff(dim=axis).any()


def test_two_stages_have_no_decoder_twin(dataset, tmp_path):
    two = {
        name: getattr(narrow(ibunet.plan(dataset)), name)[:2]
        for name in ("strides", "kernels", "widths")
    }
    plan = ibunet.plan(dataset).model_copy(update=two)
    with pytest.raises(IbunetError, match="no twin"):
        train_small(dataset, tmp_path / "model", plan=plan, ib=OnOff(placement="symmetric"))
    assert not (tmp_path / "model").exists()


def test_a_card_with_an_impossible_setting_is_named(model_folder, tmp_path):
    path = shutil.copytree(model_folder, tmp_path / "model") / "model.json"
    card = json.loads(path.read_text())
    card["settings"]["network"]["ib"]["size"] = 4
    path.write_text(json.dumps(card))
    with pytest.raises(IbunetError, match=r"model\.json: There is no kernel of size 4"):
        ibunet.load(path.parent)
