"""The kernel, the on/off block and their settings."""

import math

import pytest
import torch
from helpers import LAST
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from ibunet import IbunetError, OnOff, center_surround_kernel
from ibunet.networks.layers import PreActivationUnit, prelu_unit, relu_unit
from ibunet.networks.stage import Stage
from ibunet.nn import CenterSurround, OnOffBlock


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("size", "ratio", "total", "expected"),
    [
        (3, None, 1, (1.000000, -0.032225, -0.032225, -0.026767)),
        (5, None, 3, (0.497982, 0.228579, -0.021186, -0.014510)),
        (5, 3 / 5, 3, (0.518243, 0.231156, -0.021965, -0.015198)),
        (7, None, 5, (0.257909, 0.185352, -0.015515, -0.008241)),
        (9, None, 7, (0.158548, 0.131939, -0.011261, -0.005303)),
    ],
)
def test_kernel_values(size, ratio, total, expected):
    kernel, c = center_surround_kernel(size, ratio=ratio), size // 2
    found = [kernel[c, c, c], kernel[c, c, c + 1], kernel[c, c, 0], kernel[0, 0, 0]]
    assert [float(value) for value in found] == pytest.approx(expected, abs=1e-6)
    assert float(kernel.clamp(min=0).sum()) == pytest.approx(total, abs=1e-5)
    assert torch.equal(kernel, kernel.flip(0).permute(1, 2, 0))


@given(
    size=st.sampled_from([3, 5, 7, 9]),
    share=st.floats(0, 1),
    ratio=st.floats(0.01, 0.99),
    shape=st.sampled_from(["spherical", "cylindrical"]),
)
def test_every_allowed_kernel_is_a_balanced_centre_and_surround(size, share, ratio, shape):
    radius = 0.5 + share * (size / 2 - 0.5)
    kernel = center_surround_kernel(size, radius=radius, ratio=ratio, shape=shape)
    assert float(kernel.clamp(min=0).sum()) == pytest.approx(size - 2, abs=1e-4)
    assert float(kernel.sum()) == pytest.approx(0, abs=1e-4)
    assert kernel[(size // 2,) * 3] == kernel.max() and kernel[0, 0, 0] <= 0


@pytest.mark.parametrize("shape", ["spherical", "cylindrical"])
@pytest.mark.parametrize("radius", [1.5, 2.5])
def test_the_sign_changes_at_the_radius(shape, radius):
    line = center_surround_kernel(9, radius=radius, shape=shape)[4, 4, 4:]
    assert torch.equal(line > 0, torch.arange(5) < radius)


@pytest.mark.parametrize("axis", range(3))
def test_the_cylinder_stacks_the_2d_kernel(axis):
    ratio = 2 / 3
    sigma = 2 / (2 * ratio) * math.sqrt((1 - ratio**2) / -math.log(ratio))
    squares = torch.tensor([[x * x + y * y for x in range(-2, 3)] for y in range(-2, 3)])
    centre, surround = (torch.exp(-squares / (2 * s * s)) for s in (ratio * sigma, sigma))
    flat = centre / centre.sum() - surround / surround.sum()
    for layer in center_surround_kernel(shape="cylindrical", slice_axis=axis).unbind(axis):
        torch.testing.assert_close(layer, flat * 3 / 5 / flat.clamp(min=0).sum())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: OnOff(size=4), "no middle voxel"),
        (lambda: OnOff(size=11), "defines none"),
        (lambda: OnOff(size=3, radius=2), "wider than the kernel"),
        (lambda: OnOff(radius=0), "smaller than a voxel"),
        (lambda: OnOff(radius=math.nan), "finite"),
        (lambda: OnOff(ratio=1), "no centre"),
        (lambda: OnOff(placement="third"), "placement: Input should be 'second'"),
        (lambda: OnOff(kernel=7), "kernel: Extra"),
        (lambda: center_surround_kernel(4), "no middle voxel"),
        (lambda: center_surround_kernel(slice_axis=3), "no slice axis"),
        (lambda: CenterSurround(7), "OnOff"),
        (lambda: CenterSurround(OnOff().model_copy(update={"response": "late"})), "response"),
        (lambda: OnOffBlock(4, 8, ib=False), "OnOff"),
        (lambda: OnOffBlock(4, 7), "cannot be halved"),
        (lambda: OnOffBlock(4, 8, 2), "no middle voxel"),
        (lambda: OnOffBlock(4, 8, ib=OnOff(placement="encoder")), "One block"),
    ],
)
def test_impossible_settings_are_refused_with_the_reason(make, reason):
    with pytest.raises(IbunetError, match=reason):
        make()


def dense_block(block, x, stride, ib):
    """The paper's form: two separate pathways, and the kernel on every pair of channels."""
    small, half = block.down(x), block.first.conv.out_channels // 2

    def activate(unit, y, part):
        slope = unit.slope
        return F.prelu(y, slope[part]) if torch.is_tensor(slope) else F.leaky_relu(y, slope)

    def run(unit, x, part):
        conv, norm = unit.conv, unit.norm
        if isinstance(unit, PreActivationUnit):
            own = slice(None) if unit is block.first else part
            groups = norm.groups * x.shape[1] // len(norm.weight)
            x = F.group_norm(x.contiguous(), groups, norm.weight[own], norm.bias[own]).relu()
            return F.conv3d(x, conv.weight[part], None, conv.stride, conv.padding)
        y = F.conv3d(x, conv.weight[part], None, conv.stride, conv.padding)
        return activate(
            unit, F.instance_norm(y, weight=norm.weight[part], bias=norm.bias[part]), part
        )

    if ib.response == "after-pooling":
        x, stride = F.max_pool3d(x, stride, ceil_mode=True), 1
    pathways = []
    for sign, part in ((1, slice(0, half)), (-1, slice(half, None))):
        kernel = sign * block.response.kernel.expand(half, x.shape[1], -1, -1, -1)
        response = F.conv3d(x, kernel, stride=stride, padding=ib.size // 2)
        joined = run(block.first, small, part) + activate(block.first, response, part)
        pathways.append(run(block.second, joined, part))
    return torch.cat(pathways, dim=1) + (small if block.residual else 0)


def residual(unit):
    def make(stride, ib):
        down = nn.MaxPool3d(stride, ceil_mode=True)
        return Stage(16, 16, (3, 3, 3), stride, down=down, unit=unit, residual=True, ib=ib)

    return make


@pytest.mark.parametrize(
    "make",
    [
        lambda stride, ib: OnOffBlock(16, 8, 3, stride, ib=ib),
        lambda stride, ib: OnOffBlock(16, 8, 3, stride, pooling=True, ib=ib),
        *map(residual, (relu_unit, prelu_unit, PreActivationUnit)),
    ],
    ids=["strided", "pooled", "relu", "prelu", "pre-activation"],
)
@pytest.mark.parametrize("ib", [OnOff(), OnOff(size=3, response="after-pooling", learnable=True)])
@pytest.mark.parametrize(
    ("stride", "layout"),
    [((2, 2, 2), LAST), ((1, 2, 2), LAST), ((2, 2, 2), torch.contiguous_format)],
)
def test_block_equals_the_dense_form(make, ib, stride, layout):
    block = make(stride, ib).to(memory_format=layout)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.3)
    x = torch.randn(2, 16, 7, 10, 9).contiguous(memory_format=layout).requires_grad_()
    ours, dense = block(x), dense_block(block, x, stride, ib)
    torch.testing.assert_close(ours, dense, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(block(x), ours, atol=1e-4, rtol=1e-4)
    upstream, inputs = torch.randn_like(ours), [x, *block.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (ours, dense)), atol=2e-3, rtol=1e-3
    )


def test_a_learnable_kernel_starts_as_the_fixed_one():
    fixed, learnable = (CenterSurround(OnOff(size=7, learnable=each)) for each in (False, True))
    assert torch.equal(learnable.kernel, fixed.kernel)
    assert [*fixed.parameters()] == [] and [*learnable.parameters()] == [learnable.kernel]


def test_response_stays_float32_under_autocast():
    layer, x = CenterSurround(stride=2), (torch.randn(1, 6, 8, 8, 8) + 5).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        response = layer(x)
    torch.testing.assert_close(response, layer(x.float()))
