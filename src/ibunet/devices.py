"""Choosing a device, and what each kind can do."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import psutil
import torch

from ibunet.errors import IbunetError
from ibunet.heap import reusing_memory

Network = TypeVar("Network", bound=torch.nn.Module)


def pick_device(name: str = "auto") -> torch.device:
    """The named device; for "auto", the first of CUDA, MPS and the CPU that can run a U-Net."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if _mps_works() else "cpu"
    kind, _, number = name.lower().partition(":")
    if kind == "cuda" and (number or "0").isdecimal():
        if int(number or 0) < torch.cuda.device_count():
            return torch.device("cuda", int(number) if number else torch.cuda.current_device())
    elif not number and (kind == "cpu" or (kind == "mps" and _mps_works())):
        return torch.device(kind)
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usable = ["auto", "cpu", *cards, *(["mps"] if _mps_works() else [])]
    raise IbunetError(f"The device {name!r} is not available.", f"Use {' or '.join(usable)}.")


def _mps_works() -> bool:
    if not torch.backends.mps.is_available():
        return False
    try:  # older PyTorch lacks these 3D layers there
        ones = torch.ones(1, 1, 2, 2, 2, device="mps")
        torch.nn.functional.conv_transpose3d(ones, ones)
        torch.nn.functional.max_pool3d(ones, 2)
        torch.nn.functional.interpolate(ones, scale_factor=2, mode="trilinear")
    except RuntimeError:
        return False
    return True


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def mixed_precision(
    device: torch.device, enabled: bool, dtype: torch.dtype = torch.bfloat16
) -> AbstractContextManager[Any]:
    """Autocast to 16 bits, or leave everything in float32."""
    # Cached casts would go stale inside a CUDA graph.
    return torch.autocast(device.type, dtype, cache_enabled=False) if enabled else nullcontext()


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels-last, which cuDNN and oneDNN convolve without reordering."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last_3d


def place(network: Network, device: torch.device) -> Network:
    """Move a network to the device, in its memory format."""
    return network.to(device, memory_format=memory_format(device))  # type: ignore[call-overload]


def free_bytes(device: torch.device) -> int:
    """The memory that can still be had on the device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free, env = psutil.virtual_memory().available, os.environ
    per_core = int(env.get("SLURM_MEM_PER_CPU", 0)) * int(env.get("SLURM_CPUS_ON_NODE", 0))
    if granted := 2**20 * (int(env.get("SLURM_MEM_PER_NODE", 0)) or per_core):
        return min(free, granted - psutil.Process().memory_info().rss)  # beyond it, Slurm kills
    return free


@contextmanager
def lanes(
    streams: Sequence[torch.cuda.Stream | None],
) -> Iterator[Sequence[AbstractContextManager[Any]]]:
    """A context for each stream, whose work runs beside the others' and ends with the block."""
    real = [stream for stream in streams if stream is not None]
    for stream in real:
        stream.wait_stream(torch.cuda.current_stream())
    try:
        yield [nullcontext() if stream is None else torch.cuda.stream(stream) for stream in streams]
    finally:
        if real:
            torch.cuda.synchronize()


@contextmanager
def working_on(device: torch.device, needed_bytes: int = 0) -> Iterator[None]:
    """Make a card current and let cuDNN tune itself; running out of memory becomes a refusal.

    On the host, freed memory is kept if there is room for that beside `needed_bytes`.
    """
    try:
        if device.type == "cuda":
            with torch.cuda.device(device), torch.backends.cudnn.flags(True, benchmark=True):
                yield
        else:
            with reusing_memory() if free_bytes(device) > 3 * needed_bytes else nullcontext():
                yield
    except torch.OutOfMemoryError as error:
        raise IbunetError(
            f"The device {device} ran out of memory.",
            "Free it, choose another with --device, or train with a smaller patch_size by --plan.",
        ) from error
