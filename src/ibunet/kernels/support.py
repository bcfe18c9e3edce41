"""Where the kernels may stand in for plain PyTorch."""

import logging
from functools import cache

import torch
from torch import Tensor

from ibunet.errors import first_line

log = logging.getLogger(__name__)
_OLDEST_CARD = (8, 0)


def eager() -> bool:
    """Whether operations simply run. Compilers, tracers and `torch.func` need the plain ones."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return not (traced or torch._C._are_functorch_transforms_active())


def fusable(x: Tensor) -> bool:
    """Whether the Triton kernels can take `x`."""
    return eager() and x.dtype != torch.float64 and x.numel() > 0 and has_triton(x.device)


@cache
def has_triton(device: torch.device) -> bool:
    """Whether Triton is installed, knows the card, and finds the C compiler that it needs."""
    if device.type != "cuda" or torch.version.hip:
        return False
    if torch.cuda.get_device_capability(device) < _OLDEST_CARD:
        return False
    try:
        from ibunet.kernels.launching import try_out

        try_out(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever Triton's build steps raise
        log.info("Running without Triton, and so slower: %s", first_line(error))
        return False
    return True


def interleaved(x: Tensor) -> bool:
    """Whether `x` is a channels-last batch, as the kernels' results are."""
    return x.ndim == 5 and x.is_contiguous(memory_format=torch.channels_last_3d)


def precise(x: Tensor) -> torch.dtype:
    """The type in which to sum `x`: at least float32."""
    return torch.promote_types(x.dtype, torch.float32)


def computing_type(x: Tensor) -> torch.dtype:
    """The type in which a convolution would take `x`."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    return torch.get_autocast_dtype(x.device.type)
