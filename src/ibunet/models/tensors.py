"""Weights and checkpoints as versioned safetensors, which hold nothing that can be executed."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ibunet.errors import IbunetError
from ibunet.storage import atomic

FORMAT_VERSION = "1"


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write the file whole or not at all."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        partial.write_bytes(save(plain, {"format_version": FORMAT_VERSION}))


def read_tensors(path: Path, live: Mapping[str, Tensor], fix: str) -> dict[str, Tensor]:
    """Copy a file's tensors into the `live` ones of the same names, and return the others."""
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get("format_version")
            stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise IbunetError(f"It is missing or damaged ({error}).", fix, file=path) from error
    if version != FORMAT_VERSION:
        raise IbunetError(
            f"Its format version is {version}, but this ibunet reads up to {FORMAT_VERSION}.",
            "A newer ibunet may open it.",
            file=path,
        )
    with torch.no_grad():
        for name, tensor in live.items():
            if name not in stored or stored[name].shape != tensor.shape:
                raise IbunetError(f"It does not fit the plan, at {name}.", fix, file=path)
            tensor.copy_(stored.pop(name))
    return {name: tensor.clone() for name, tensor in stored.items()}  # lets go of the mapped file
