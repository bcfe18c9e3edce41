"""Each kernel against its plain reference, forward and backward.

Without a card, Triton's interpreter runs them on the CPU. It has no bfloat16.
"""

import logging
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import LAST, make_network
from torch.nn import functional as F

from ibunet.datasets.labels import Label, LabelScheme
from ibunet.kernels import support
from ibunet.kernels.filtering import filtered
from ibunet.networks import convolving, norms
from ibunet.networks.build import BACKBONES
from ibunet.networks.convolving import Conv, UpConv
from ibunet.training.loss import Loss, tallies
from ibunet.transforms.spatial import Scans, sample

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_CARD else "cpu")
HALF = torch.bfloat16 if ON_CARD else torch.float16
OLDEST_TRITON = None if ON_CARD else "3.7"  # older interpreters fail on today's NumPy
ROUNDING = torch.finfo(HALF).eps
# Large enough on a card that each program has several tiles.
SIZES = [(3, 5, 7), (1, 1, 2), (45, 61, 83) if ON_CARD else (2, 19, 9)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fused(monkeypatch):
    """Calls a function with the kernels, which all other calls go without."""
    pytest.importorskip("triton", OLDEST_TRITON)
    from ibunet.kernels import narrow

    monkeypatch.setattr(support, "has_triton", lambda _: False)
    monkeypatch.setattr(narrow, "best_pace", lambda *_: narrow.PACES[0])
    monkeypatch.setattr(narrow, "best_gradient_pace", lambda *_: narrow.GRADIENT_PACES[0])

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch, torch.backends.cudnn.flags(True, benchmark=True):
            patch.setattr(support, "has_triton", lambda _: True)
            return function(*arguments, **options)

    return call


def batch(*shape, mean=0, dtype=torch.float32, device=DEVICE):
    x = torch.randn(shape, device=device) + mean
    return x.to(dtype, memory_format=LAST).requires_grad_()


def assert_same(ours, exact, inputs, tolerance, kind):
    """The results and all gradients, each to within `tolerance` of its size."""
    assert kind in ours.grad_fn.name()
    upstream = torch.randn_like(ours)
    found = [ours, *torch.autograd.grad(ours, inputs, upstream)]
    expected = [exact, *torch.autograd.grad(exact, inputs, upstream.to(exact.dtype))]
    for a, b in zip(found, expected, strict=True):
        assert (a.double() - b).norm() <= tolerance * (b.double().norm() + 1e-2)


@pytest.mark.parametrize("size", [SIZES[0], SIZES[2]])
@pytest.mark.parametrize(
    ("kind", "samples", "channels", "slope", "dtype", "mean", "tolerance"),
    [
        (norms.InstanceNorm, 2, 32, 0.01, torch.float32, 0, 1e-3),
        (norms.InstanceNorm, 1, 6, 1, torch.float32, 1e4, 2e-3),
        (norms.InstanceNorm, 3, 40, 0.01, HALF, 30, 2 * ROUNDING),
        (norms.GroupNorm, 2, 24, 0, torch.float32, 0, 1e-3),
        (norms.GroupNorm, 1, 40, 1, torch.float32, 1e4, 2e-3),
    ],
)
def test_norm(fused, size, kind, samples, channels, slope, dtype, mean, tolerance):
    norm, x = kind(channels).to(DEVICE), batch(samples, channels, *size, mean=mean, dtype=dtype)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    exact = F.leaky_relu(norms.group_norm(x.double(), norm.groups, norm.weight, norm.bias), slope)
    assert_same(fused(norm, x, slope), exact, [x, *norm.parameters()], tolerance, "Norm")


def test_the_norm_takes_a_gradient_that_is_a_slice_of_channels(fused):
    norm, x = norms.InstanceNorm(8).to(DEVICE), batch(2, 8, 3, 5, 7)
    ours, exact = (torch.cat([x, y], 1) for y in (fused(norm, x, 0.5), norm(x, 0.5)))
    assert_same(ours, exact, [x], 1e-4, "Cat")


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("kind", "parts", "outputs", "kernel", "options", "mean"),
    [
        ("Thin", [1], 32, (3, 3, 3), {"bias": False}, 0),
        ("Thin", [2], 40, (1, 5, 3), {}, 30),
        ("Thin", [64], 3, (1, 1, 1), {}, 0),
        ("Thin", [32], 37, (1, 1, 1), {}, 30),
        ("Narrow", [32], 32, (3, 3, 3), {"bias": False}, 30),
        ("Narrow", [32, 32], 32, (3, 3, 3), {"bias": False}, 0),
        ("Narrow", [64], 32, (1, 3, 3), {"bias": False}, 0),
        ("Narrow", [64], 64, (3, 3, 3), {"bias": False, "groups": 2}, 0),
    ],
)
def test_convolution(fused, size, kind, parts, outputs, kernel, options, mean):
    padding = [side // 2 for side in kernel]
    conv = Conv(sum(parts), outputs, kernel, padding=padding, **options)
    conv.to(DEVICE, memory_format=LAST)
    xs = tuple(batch(2, channels, *size, mean=mean, dtype=HALF) for channels in parts)
    with torch.autocast(DEVICE.type, HALF):
        ours = fused(conv, xs)
    weights = [parameter.double() for parameter in conv.parameters()]
    exact = F.conv3d(torch.cat(xs, 1).double(), *weights, padding=padding, groups=conv.groups)
    assert_same(ours, exact, [*xs, *conv.parameters()], 2 * ROUNDING, kind)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("channels", "shape", "stride"),
    [
        (1, (1, 1, 5, 5, 5), (2, 2, 2)),
        (2, (4, 1, 1, 3, 3), (1, 1, 1)),
        (4, (2, 2, 3, 3, 3), (1, 2, 2)),
    ],
)
def test_filter(fused, size, channels, shape, stride):
    x, weight = batch(2, channels, *size, mean=100), torch.randn(shape, device=DEVICE)
    exact = filtered(x.double(), weight.double(), stride)
    assert_same(fused(filtered, x, weight, stride), exact, [x], 1e-5, "Stencil")


@pytest.mark.parametrize(("count", "mean", "size"), [(2, 0, SIZES[2]), (36, 80, SIZES[0])])
@pytest.mark.parametrize("regions", [False, True])
def test_tallies(fused, count, mean, size, regions):
    labels = [
        Label(name=str(v), values=(v, count) if regions else (v,), written=v)
        for v in range(1, count + 1)
    ]
    loss = Loss(LabelScheme(labels=labels, regions=regions, ignore=99), False).to(DEVICE)
    logits = batch(2, loss.labels.outputs, *size, mean=mean)
    codes = torch.randint(-1, count + 2, (2, *size), dtype=torch.int16, device=DEVICE)
    arguments = logits, codes, loss.targets, regions, loss.ignored
    ours, plain = fused(tallies, *arguments), tallies(*arguments)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    assert_same(ours, plain, [logits], 1e-4, "Tallies")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("size", [(1, 1, 2), (3, 5, 7), (13, 22, 17)])
@pytest.mark.parametrize(
    ("parts", "outputs", "kernel", "groups", "mean"),
    [
        ([32], 32, (3, 3, 3), 1, 1000),
        ([32, 64], 32, (3, 3, 3), 1, 0),
        ([32], 96, (1, 3, 3), 1, 0),
        ([64], 128, (3, 3, 3), 2, 0),
    ],
)
def test_winograd(monkeypatch, threads, size, parts, outputs, kernel, groups, mean):
    monkeypatch.setattr(convolving, "_WINOGRAD_VOXELS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    padding = [side // 2 for side in kernel]
    conv = Conv(sum(parts), outputs, kernel, padding=padding, groups=groups, bias=False)
    xs = tuple(batch(2, channels, *size, mean=mean, device="cpu") for channels in parts)
    exact = F.conv3d(torch.cat(xs, 1).double(), conv.weight.double(), None, 1, padding, 1, groups)
    ours = conv.to(memory_format=LAST)(xs)
    assert_same(ours, exact, [*xs, conv.weight], 2e-5, "Winograd")


@pytest.mark.parametrize(("stride", "bias"), [((2, 2, 2), True), ((1, 2, 2), False)])
def test_upsampling(stride, bias):
    up, x = UpConv(6, 4, stride, bias), batch(2, 6, 3, 5, 7, mean=30, device="cpu")
    exact = F.conv_transpose3d(x, up.weight, up.bias, stride)
    assert_same(up(x), exact, [x, *up.parameters()], 1e-5, "Permute")


def wide_network(backbone="nnunet"):
    stages = {"widths": (32, 64), "kernels": ((3, 3, 3),) * 2, "strides": ((1, 1, 1), (2, 2, 2))}
    return make_network(backbone, **stages, patch_size=(4, 8, 6)).to(memory_format=LAST)


def outcome(network, x):
    [y] = network(x)
    gradients = torch.autograd.grad(y.float().square().mean(), [*network.parameters()])
    return y, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("backbone", ["nnunet", "segresnet", "vnet"])
def test_a_whole_network_is_as_exact_as_the_plain_one(fused, backbone):
    network, x = wide_network(backbone).to(DEVICE), torch.randn(2, 1, 4, 8, 6, device=DEVICE)
    exact = outcome(network, x)
    with torch.autocast(DEVICE.type, HALF):
        ours, plain = fused(outcome, network, x), outcome(network, x)
    assert not torch.equal(ours[1], plain[1])  # the logits can round to the same 16 bits
    for a, b, truth in zip(ours, plain, exact, strict=True):
        assert (a - truth).norm() < 2 * (b - truth).norm() + 4 * ROUNDING * truth.norm()


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_whole_network_by_winograd(monkeypatch, small_transformer, backbone):
    network, x = wide_network(backbone), torch.randn(2, 1, 4, 8, 6)
    plain = outcome(network, x)
    monkeypatch.setattr(convolving, "_WINOGRAD_VOXELS", 0)
    for a, b in zip(outcome(network, x), plain, strict=True):
        assert (a - b).norm() < 2e-3 * b.norm()
        assert torch.equal(a, b) == (backbone == "vnet")  # whose kernels are larger


def test_what_the_kernels_cannot_take_is_left_to_pytorch():
    conv = Conv(32, 32, 3, padding=1, bias=False).to(memory_format=LAST)
    x = batch(1, 32, 16, 16, 16, device="cpu")
    assert "Winograd" in conv(x).grad_fn.name()
    assert "Winograd" not in conv(x.contiguous()).grad_fn.name()
    with torch.autocast("cpu", torch.bfloat16):
        assert conv(x).dtype == torch.bfloat16
    total = conv(x).sum()
    with torch.autocast("cpu", torch.bfloat16):
        [gradient] = torch.autograd.grad(total, x)
    assert (torch.func.grad(lambda x: conv(x).sum())(x) - gradient).abs().max() < 1e-4
    for wrong in (x.double(), torch.cat([x, x], 1), (x[:, :16], x[:, 16:, 1:])):
        with pytest.raises(RuntimeError):
            conv(wrong)
    assert "Winograd" not in conv.double()(x.double()).grad_fn.name()


@pytest.mark.parametrize(("capability", "told"), [((7, 5), False), ((9, 0), True)])
def test_an_old_card_or_a_missing_triton_gets_the_plain_code(monkeypatch, caplog, capability, told):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setitem(sys.modules, "ibunet.kernels.launching", None)
    with caplog.at_level(logging.INFO, "ibunet"):
        assert not support.has_triton.__wrapped__(torch.device("cuda"))
    assert ("without Triton" in caplog.text) == told


def test_a_trial_keeps_the_fastest_way_that_runs_and_is_right(monkeypatch):
    tuning = pytest.importorskip("ibunet.kernels.tuning")
    results = {None: 1.004, "slow": 1.008, "fast": 1.002, "wrong": 0.5, "nan": math.nan}

    def work(way):
        if way == "too large":
            raise tuning.OutOfResources(2, 1, "shared memory")
        return torch.tensor([results[way]])

    monkeypatch.setattr(tuning, "_seconds", lambda work: float(work()))
    losers = ["slow", "wrong", "nan", "too large"]
    assert [tuning.fastest(work, ways) for ways in (losers, [*losers, "fast"])] == [None, "fast"]


@pytest.mark.parametrize("kd", [1, 3])
def test_every_pace_passes_its_trial(monkeypatch, kd):
    pytest.importorskip("triton", OLDEST_TRITON)
    from ibunet.kernels import narrow

    passed = []
    monkeypatch.setattr(narrow, "_TRIAL_GRID", (3, 4, 5))
    monkeypatch.setattr(
        "ibunet.kernels.tuning._seconds", lambda _: passed.append(1) or -len(passed)
    )
    chosen = [
        best.__wrapped__(DEVICE, HALF, kd) for best in (narrow.best_pace, narrow.best_gradient_pace)
    ]
    assert None not in chosen
    if not ON_CARD:  # where some may not fit
        assert len(passed) == 2 + len(narrow.PACES) + len(narrow.GRADIENT_PACES)


@pytest.mark.skipif(ON_CARD, reason="the other tests compile them there")
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_for_a_card(capability, tmp_path):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_kernels.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = subprocess.check_output(
        [sys.executable, script, str(capability)], env=environment, text=True
    )
    assert {line.split(".")[0] for line in built.split()} == {
        "norm", "sampling", "stencil", "tallies", "thin", "walking",
    }  # fmt: skip


def test_sampling(fused):
    shapes, origins = torch.tensor([[4, 9, 5], [7, 3, 6]]), torch.tensor([[0, 0, 0], [2, 0, 1]])
    images, codes = torch.randn(2, 307) + 1000, torch.randint(4, (307,), dtype=torch.int16)
    images[:, 0], codes[0] = 0, -1
    scans = Scans(*(t.to(DEVICE) for t in (images, codes, torch.tensor([1, 181]), origins, shapes)))
    points = torch.rand(2, 3, 5, 11, 7, device=DEVICE) * 9 - 1.5
    points[:, :, 0] = points[:, :, 0].round()
    ours, plain = fused(sample, scans, points), sample(scans, points)
    assert len(ours[1].unique()) == 5
    torch.testing.assert_close(ours, plain)
