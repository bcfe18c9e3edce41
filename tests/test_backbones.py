"""Each backbone against its paper, or against another implementation of it."""

import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from helpers import LAST, THICK, make_network
from monai.networks import nets
from torch import nn
from torch.nn import functional as F

import ibunet
from ibunet.networks import norms
from ibunet.networks.backbones import transunet
from ibunet.networks.build import BACKBONES
from ibunet.networks.convolving import joined
from ibunet.networks.layers import Unit

CUBIC = {"kernels": [(3, 3, 3)] * 4, "strides": [(1, 1, 1), *[(2, 2, 2)] * 3]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def of_kind(module, kind):
    return [part for part in module.modules() if isinstance(part, kind)]


def lend_convolutions(source, target):
    """Copy weights between modules whose convolutions come in the same order."""
    kind = nn.Conv3d | nn.ConvTranspose3d
    for a, b in zip(of_kind(source, kind), of_kind(target, kind), strict=True):
        b.weight = a.weight
        if b.bias is not None:
            b.bias = a.bias


def published(backbone, ib=False):
    with torch.device("meta"):
        return ibunet.build_network(
            backbone, in_channels=1, num_classes=2, patch_size=(64, 64, 64), ib=ib
        )


@pytest.mark.parametrize("mean", [0, 100])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(("kind", "groups"), [(norms.InstanceNorm, 16), (norms.GroupNorm, 8)])
def test_norms_equal_pytorchs_and_keep_the_layout(kind, groups, mean, batch):
    norm = kind(16)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    x = (torch.randn(batch, 16, 7, 9, 11) + mean).contiguous(memory_format=LAST).requires_grad_()
    inputs, upstream = [x, norm.weight, norm.bias], torch.randn_like(x)
    exact = F.group_norm(x.double().contiguous(), groups, *(t.double() for t in inputs[1:])).float()
    expected = torch.autograd.grad(exact, inputs, upstream)
    for y in (norm(x), norms.group_norm(x, groups, *inputs[1:])):
        assert y.is_contiguous(memory_format=LAST)
        torch.testing.assert_close(y, exact, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(
            torch.autograd.grad(y, inputs, upstream), expected, atol=2e-2, rtol=1e-3
        )


def test_nnunet_is_nnunets_network():
    ours = make_network("nnunet", 2, ib=False)
    theirs = PlainConvUNet(
        *(2, 4, THICK["widths"], nn.Conv3d, THICK["kernels"], THICK["strides"], 2, 3, 2),
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        deep_supervision=True,
    )
    lend_convolutions(theirs.encoder, ours.encoder)
    lend_convolutions(theirs.decoder.stages[::-1], ours.decoder)
    lend_convolutions(theirs.decoder.transpconvs[::-1], ours.up)
    lend_convolutions(theirs.decoder.seg_layers[:0:-1], ours.heads)
    x = torch.randn(2, 2, 6, 16, 24)
    torch.testing.assert_close(ours(x), theirs(x)[:-1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.eval()(x), theirs(x)[0], atol=1e-4, rtol=1e-4)


def test_unet_is_monais_basic_unet():
    shape = {name: [*sizes, sizes[-1]] for name, sizes in CUBIC.items()}
    ours = make_network("unet", 2, ib=False, widths=(4, 4, 8, 16, 32), **shape).eval()
    theirs = nets.BasicUNet(3, 2, 3, (4, 4, 8, 16, 32, 4), act="relu").eval()
    down = [theirs.conv_0, theirs.down_1, theirs.down_2, theirs.down_3, theirs.down_4]
    lend_convolutions(nn.ModuleList(down), ours.encoder)
    for level in range(4):
        up = getattr(theirs, f"upcat_{level + 1}")
        lend_convolutions(up.upsample, ours.up[level])
        lend_convolutions(up.convs, ours.decoder[level])
        first = ours.decoder[level].first.conv  # MONAI puts the skip first
        first.weight = nn.Parameter(first.weight.roll(first.out_channels, 1))
    lend_convolutions(theirs.final_conv, ours.heads[0])
    x = torch.randn(2, 2, 32, 32, 48)
    torch.testing.assert_close(ours(x), theirs(x), atol=1e-3, rtol=1e-3)


def test_segresnet_is_monais():
    ours = make_network("segresnet", 2, ib=False, widths=(8, 16, 32, 64), **CUBIC).eval()
    theirs = nets.SegResNet(in_channels=2, out_channels=3).eval()
    lend_convolutions(nn.ModuleList([theirs.convInit, theirs.down_layers]), ours.encoder)
    lend_convolutions(theirs.up_samples[::-1], ours.up)
    lend_convolutions(theirs.up_layers[::-1], ours.decoder)
    lend_convolutions(theirs.conv_final, ours.heads[0])
    x = torch.randn(2, 2, 16, 16, 24)
    torch.testing.assert_close(ours(x), theirs(x), atol=1e-4, rtol=1e-4)


def test_vnet_has_its_papers_stages():
    def rows(stages):
        return [[(c.out_channels, c.kernel_size[0]) for c in of_kind(s, nn.Conv3d)] for s in stages]

    network = published("vnet")
    assert rows(network.encoder[:4]) == [
        [(16, 5)],
        [(32, 2), (32, 5), (32, 5)],
        [(64, 2), *[(64, 5)] * 3],
        [(128, 2), *[(128, 5)] * 3],
    ]
    assert rows(network.decoder) == [[(32, 5)], [(64, 5)] * 2, [(128, 5)] * 3, [(256, 5)] * 3]
    assert all(unit.slope.requires_grad for unit in of_kind(network, Unit))


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_vnets_first_stage_is_residual_and_stays_within_thick_slices(channels):
    stage = make_network("vnet", channels, widths=(8, 8, 8, 8)).encoder[0]
    x = torch.randn(2, channels, 4, 8, 8)
    assert stage.first.conv.kernel_size == (1, 5, 5)
    torch.testing.assert_close(stage(x), stage.first(x) + x[:, torch.arange(4) % channels])


def test_an_attention_gate_is_additive_and_starts_open():
    gate = make_network("attention-unet").gates[0]
    skip, below = torch.rand(2, 4, 3, 8, 8) + 0.1, torch.rand(2, 8, 3, 4, 4)
    weights = gate(skip, below) / skip
    torch.testing.assert_close(weights, weights[:, :1].expand_as(weights))
    assert 0.8 < weights.min() < weights.max() < 1
    # By hand, for a skip of ones: sigmoid(0.5 * relu(16 * 0.25 + 8 * g) * 4 - 3).
    for layer, value in ((gate.skip, 0.25), (gate.below, 1), (gate.score, 0.5)):
        nn.init.constant_(layer.weight, value)
    nn.init.constant_(gate.score.bias, -3)
    for g, logit in ((-0.25, 1.0), (-1.0, -3.0)):
        gated = gate(torch.ones_like(skip), torch.full_like(below, g))
        torch.testing.assert_close(gated, torch.full_like(skip, logit).sigmoid())


def test_transunet_has_its_papers_size():
    counts = [sum(p.numel() for p in published(b).parameters()) for b in ("nnunet", "transunet")]
    layer = nn.TransformerEncoderLayer(768, 12, 3072, device="meta")
    layers = 12 * (sum(p.numel() for p in layer.parameters()) + 2 * 768)
    around = 2 * 320 * 768 + 768 + 320 + 4**3 * 768 + 2 * 768  # convolutions, positions, last norm
    assert counts[1] - counts[0] == layers + around


def test_a_transformer_layer_is_pytorchs(small_transformer):
    ours = transunet.Layer()
    theirs = nn.TransformerEncoderLayer(24, 3, 96, 0, "gelu", batch_first=True, norm_first=True)
    nn.init.ones_(ours.gains)
    attention = theirs.self_attn
    ours.qkv.weight, ours.qkv.bias = attention.in_proj_weight, attention.in_proj_bias
    ours.attention_out, ours.mlp[1], ours.mlp[3] = (
        attention.out_proj,
        theirs.linear1,
        theirs.linear2,
    )
    tokens = torch.randn(2, 10, 24)
    torch.testing.assert_close(ours(tokens), theirs(tokens))


def test_each_token_returns_to_its_voxel(small_transformer):
    transformer, x = transunet.Transformer(4, (2, 3, 4)), torch.randn(1, 4, 2, 3, 4)
    for layer in transformer.layers[:-1]:
        nn.init.zeros_(layer.gains)
    other = x.clone()
    other[0, :, 1, 0, 2] += 1
    change = (transformer(other) - transformer(x)).abs().amax(1)[0]
    assert (change > 1e-3).nonzero().tolist() == [[1, 0, 2]]


@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_block_saves_parameters(backbone):
    plain, ours = (
        sum(p.numel() for p in published(backbone, ib).parameters()) for ib in (False, True)
    )
    assert plain - ours == (64_000 if backbone == "vnet" else 55_296)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_layer_stays_channels_last(backbone, channels, small_transformer, request):
    torch.set_num_threads(2)  # on one thread, PyTorch's 1×1×1 convolutions are channels-first
    request.addfinalizer(lambda: torch.set_num_threads(1))
    network, layouts = make_network(backbone, channels, widths=(8,) * 4).to(memory_format=LAST), []
    for module in of_kind(network, nn.Conv3d | nn.ConvTranspose3d | norms.Norm):
        module.register_forward_pre_hook(
            lambda _, inputs: layouts.append(joined(inputs[0]).is_contiguous(memory_format=LAST))
        )
    network(torch.randn(2, channels, 6, 16, 24).contiguous(memory_format=LAST))
    assert layouts and all(layouts)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("layout", [LAST, torch.contiguous_format])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_gradients_are_those_of_the_plain_norm(
    backbone, batch, layout, monkeypatch, small_transformer
):
    network = make_network(backbone, widths=(16, 16, 8, 8)).to(memory_format=layout)
    x = torch.randn(batch, 1, 6, 16, 24)

    def gradients(x):
        loss = sum(level.square().mean() for level in network(x))
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*network.parameters()])])

    fast = gradients(x.contiguous(memory_format=layout))
    monkeypatch.setattr(
        norms.Norm,
        "forward",
        lambda m, x, slope=1, **_: F.leaky_relu(
            norms.group_norm(x, m.groups, m.weight, m.bias), slope
        ),
    )
    network.to(memory_format=torch.contiguous_format)
    # As a whole, since rounding can put a single value on the other side of a ReLU's kink.
    assert (fast - gradients(x)).norm() < 0.01 * fast.norm()


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_heads_can_start_at_one_part_labels_in_eleven(backbone, regions, small_transformer):
    network = make_network(backbone, outputs=5, widths=(32, 8, 8, 8)).eval()
    network.favour_background(regions)
    logits = network(torch.randn(1, 1, 6, 16, 24)).detach()
    labelled = logits.sigmoid().sum(1) if regions else 1 - logits.softmax(1)[:, 0]
    assert float(labelled.mean()) == pytest.approx(1 / 11, abs=0.05)
