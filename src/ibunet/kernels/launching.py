"""What the Triton kernels share: tensors as rows of channels, and how work is spread."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LAUNCHING = threading.Lock()  # Triton fills its caches at a kernel's first call, unguarded


def launch(kernel: Any, grid: Sequence[int], first: Tensor, /, *rest: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument."""
    with _LAUNCHING, torch.cuda.device_of(first):
        kernel[tuple(grid)](first, *rest, **options)


def rows(x: Tensor) -> Tensor:
    """(B, C, D, H, W) as (B·D·H·W, C). No copy, if it is channels-last or a slice of that."""
    flat = x.movedim(1, -1).flatten(0, 3)
    return flat if flat.stride(1) == 1 else flat.contiguous()


def empty(like: Tensor, channels: int, dtype: torch.dtype | None = None) -> Tensor:
    """A channels-last batch on the grid of `like`."""
    shape = (len(like), channels, *like.shape[2:])
    return torch.empty(
        shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last_3d
    )


def processors(device: torch.device) -> int:
    """How many programs run side by side, at one per multiprocessor."""
    if device.type != "cuda":  # Triton's interpreter
        return 3
    return torch.cuda.get_device_properties(device).multi_processor_count


def spread(count: int, tile: int, programs: int) -> tuple[int, int]:
    """Share `count` items among at most so many programs: how many, and each one's whole tiles."""
    span = tile * triton.cdiv(count, tile * max(1, programs))
    return triton.cdiv(count, span), span


@triton.jit
def _nothing(x):
    tl.store(x, 0.0)


def try_out(device: torch.device) -> None:
    """Build and run a kernel."""
    launch(_nothing, [1], torch.empty(1, device=device))
