"""A recipe's optimisers. Every rate is a tensor, which a captured graph reads anew."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ibunet.networks.backbones.base import EncoderDecoder
from ibunet.networks.layers import Convolution
from ibunet.recipes import Recipe

_QUINTIC = 3.4445, -4.775, 2.0315  # steep at zero, at the price of ending only near 1
_ITERATIONS = 5
_LEAST_CHANNELS = 8


def orthogonalised(x: Tensor) -> Tensor:
    """(B, long, short) matrices with all their larger singular values moved to about 1.

    This is Newton and Schulz's iteration. In float32 it runs on the small Gram matrix, which
    spares most of the products; 16 bits would not keep that matrix positive.
    """
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    at_once = _ITERATIONS if x.dtype == torch.float32 else 1
    for _ in range(_ITERATIONS // at_once):
        gram = x.mT @ x
        product = factor = _quintic(gram)
        for _ in range(at_once - 1):
            gram = factor @ gram @ factor
            factor = _quintic(gram)
            product = product @ factor
        x = x @ product
    return x


def _quintic(gram: Tensor) -> Tensor:
    """What one iteration multiplies a matrix by."""
    a, b, c = _QUINTIC
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised for each convolution (Jordan et al., 2024).

    With `bfloat16`, matrices are padded into a few batches, as a card would otherwise spend its
    time starting small kernels.
    """

    def __init__(self, group: dict[str, Any], momentum: float, decay: float, bfloat16: bool):
        super().__init__([group], {"momentum": momentum, "weight_decay": decay})
        self.dtype = torch.bfloat16 if bfloat16 else torch.float32
        batches = defaultdict(list)
        for index, weight in enumerate(group["params"]):
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            batches[_matrix(weight).shape[1] if bfloat16 else index].append(weight)
        self.batches = list(batches.values())

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        rate, momentum = group["lr"], group["momentum"]
        for weights in self.batches:
            gradients = [weight.grad for weight in weights]
            means = [self.state[weight]["momentum_buffer"] for weight in weights]
            torch._foreach_lerp_(means, gradients, 1 - momentum)
            ahead = torch._foreach_lerp(gradients, means, momentum)
            updates = orthogonalised(pad_sequence([*map(_matrix, ahead)], True).to(self.dtype))
            torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
            for weight, update in zip(weights, updates, strict=True):
                update = update[: weight.numel() // update.shape[1]]
                rows = update.T if _is_wide(weight) else update
                target = weight.movedim(1, -1)
                target.sub_(rows.reshape(target.shape) * rate)


def _is_wide(weight: Tensor) -> bool:
    return weight.numel() >= len(weight) ** 2


def _matrix(weight: Tensor) -> Tensor:
    """A channels-last weight as (long, short)."""
    rows = weight.movedim(1, -1).flatten(1)
    return rows.T if _is_wide(weight) else rows


def make_optimizers(
    network: EncoderDecoder, recipe: Recipe, device: torch.device, bfloat16: bool
) -> Sequence[torch.optim.Optimizer]:
    """Each parameter is in one group, whose `share` is its part of the recipe's rate."""
    fused = device.type in ("cpu", "cuda")

    def group(share: float, parameters: Sequence[nn.Parameter | Tensor]) -> dict[str, Any]:
        rate = torch.zeros((), device=device if fused else "cpu")
        return {"params": parameters, "share": share, "lr": rate}

    common: dict[str, Any] = {"weight_decay": recipe.weight_decay, "fused": fused}
    if recipe.optimizer == "sgd":
        everything = group(1, list(network.parameters()))
        return [torch.optim.SGD([everything], momentum=recipe.momentum, nesterov=True, **common)]
    # The first layer, the heads and the gates have too few channels to be worth turning.
    hidden = dict.fromkeys(
        layer.weight
        for layer in network.modules()
        if recipe.optimizer == "muon"
        and isinstance(layer, Convolution)
        and layer not in network.head_convolutions()
        and min(layer.weight.shape[:2]) >= _LEAST_CHANNELS
    )
    adam = torch.optim.AdamW(
        [
            group(share, [parameter for parameter in some if parameter not in hidden])
            for share, some in network.adam_groups()
        ],
        betas=(recipe.momentum, recipe.second_beta),
        capturable=device.type == "cuda",
        **common,
    )
    if not hidden:
        return [adam]
    matrices = group(recipe.muon_share, list(hidden))
    return [adam, Muon(matrices, recipe.momentum, recipe.muon_decay, bfloat16)]
