"""What a figure was measured on."""

import itertools
import platform
from importlib.metadata import distributions

import psutil
import torch

from ibunet.devices import has_bfloat16


def describe(device, *packages):
    """The hardware and the versions, in a line."""
    processor = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    return ", ".join(
        [
            torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "bfloat16" if has_bfloat16(device) else "float32",
            f"{psutil.cpu_count()} cores of {processor}",
            *(
                f"{name} {found.version}"
                for name in ("torch", *packages)
                for found in itertools.islice(distributions(name=name), 1)
            ),
        ]
    )
