"""`build_network` and `ibunet.nn`, as someone's own training code uses them."""

import copy
import io
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import LAST
from torch.nn import functional as F

import ibunet
from ibunet import IbunetError, OnOff
from ibunet.networks.build import BACKBONES
from ibunet.nn import CenterSurround, OnOffBlock

SMALL = {"in_channels": 2, "num_classes": 3, "patch_size": (4, 8, 12), "spacing_mm": (4, 1, 1)}
MAKERS = {name: lambda name=name: ibunet.build_network(name, **SMALL) for name in BACKBONES} | {
    "block": lambda: OnOffBlock(2, 8, stride=(1, 2, 2), ib=OnOff(learnable=True)),
    "layer": lambda: CenterSurround(stride=2),
}
each_module = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@pytest.fixture(autouse=True)
def seeded(small_transformer):
    torch.manual_seed(0)


@pytest.fixture
def x():
    return torch.randn(2, 2, 4, 8, 12, requires_grad=True)


def outcome(module, x):
    y = module(x)
    return y, *torch.autograd.grad(y.float().square().mean(), [x, *module.parameters()])


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("size", [(5, 17, 23), (8, 24, 40), (3, 9, 30)])
def test_logits_have_the_inputs_size(backbone, size):
    options = SMALL | {"patch_size": (5, 17, 23)}
    network, x = ibunet.build_network(backbone, **options), torch.randn(1, 2, *size)
    F.cross_entropy(network(x), torch.randint(3, (1, *size))).backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
    assert network.eval()(x).shape == (1, 3, *size)


def test_odd_sizes_are_padded_at_the_far_end_and_supervised_at_each_scale():
    options = SMALL | {"patch_size": (4, 32, 32)}
    network, x = (
        ibunet.build_network(**options, deep_supervision=True),
        torch.randn(1, 2, 4, 29, 30),
    )
    finest, coarser = network(x)
    assert coarser.shape == (1, 3, 4, 15, 15)
    torch.testing.assert_close(finest, network.eval()(F.pad(x, (0, 2, 0, 3)))[..., :29, :30])


def test_it_has_the_stages_of_a_plan(dataset):
    plan = ibunet.plan(dataset)
    layout = ibunet.build_network(
        in_channels=1, num_classes=3, patch_size=plan.patch_size, spacing_mm=plan.spacing_mm
    ).layout
    assert (layout.strides, layout.kernels, layout.widths) == (
        plan.strides,
        plan.kernels,
        plan.widths,
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"backbone": "resnet"}, "'vnet'"),
        ({"ib": "yes"}, "OnOff"),
        ({"num_classes": 0}, "no classes"),
        ({"patch_size": (64, 64)}, "patch_size is 64×64"),
        ({"spacing_mm": (0, 1, 1)}, "spacing_mm is 0×1×1"),
        ({"patch_size": (4, 4, 4)}, "too small"),
        ({"ib": OnOff(placement="symmetric")}, "no twin"),
    ],
)
def test_refusals(change, reason):
    with pytest.raises(IbunetError, match=reason):
        ibunet.build_network(**SMALL | change)


@pytest.mark.parametrize("make", [MAKERS["nnunet"], MAKERS["block"], MAKERS["layer"]])
def test_a_scan_without_a_batch_axis_is_refused(make, x):
    with pytest.raises(IbunetError, match="B, C, D, H, W"):
        make()(x[0])


@each_module
def test_copies_and_state_dicts(make, x):
    module, other, file = make(), make(), io.BytesIO()
    torch.save(module.state_dict(), file)
    for tensor in other.state_dict().values():
        tensor.zero_()
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    twin, expected = copy.deepcopy(module), outcome(module, x)
    for tensor in module.state_dict().values():
        tensor.zero_()
    for each in (other, twin):
        torch.testing.assert_close(outcome(each, x), expected, atol=0, rtol=0)


@each_module
@pytest.mark.parametrize("layout", [LAST, torch.contiguous_format])
def test_autocast(make, layout, x):
    module = make().to(memory_format=layout)
    exact = outcome(module, x)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = outcome(module, x)
    assert (mixed[0] - exact[0]).norm() < 0.05 * exact[0].norm()
    flat = [torch.cat([g.flatten() for g in each[1:]]) for each in (mixed, exact)]
    assert F.cosine_similarity(*flat, dim=0) > 0.95


@each_module
def test_it_computes_in_double_precision(make, x):
    module = make()
    single = module(x)
    torch.testing.assert_close(module.double()(x.double()), single.double(), atol=1e-3, rtol=1e-3)


@each_module
def test_it_compiles_to_one_graph(make, x):
    """Traced forward and backward, without generating code, which takes minutes for them all."""
    torch.compiler.reset()
    module = make()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(outcome(compiled, x), outcome(module, x), atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_the_compiled_block_equals_the_plain_one(x):
    block = MAKERS["block"]()
    compiled = torch.compile(block, fullgraph=True)
    torch.testing.assert_close(outcome(compiled, x), outcome(block, x), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("heading", ["A whole network", "The block in another network"])
def test_the_manuals_examples_train(heading):
    page = (Path(__file__).parents[1] / "docs/networks.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(f"# {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1], names)
    network, images = names["network"], torch.randn(1, 1, 8, 32, 32).repeat(1, 1, 4, 1, 1)
    [layer] = [part for part in network.modules() if isinstance(part, CenterSurround)]
    calls = []
    layer.register_forward_hook(lambda *_: calls.append(1))
    optimizer, losses = torch.optim.Adam(network.parameters()), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(network(images), (images[:, 0] > 0).long())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert len(calls) == 3 and losses[2] < losses[0]
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert torch.equal(layer.kernel, ibunet.center_surround_kernel())
