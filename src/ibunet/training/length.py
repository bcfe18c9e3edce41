"""How long to train, and whether that is long enough to compile."""

import math
import re

import torch

from ibunet.devices import has_bfloat16
from ibunet.errors import IbunetError
from ibunet.kernels.support import has_triton
from ibunet.models.card import Settings
from ibunet.planning.plan import Plan
from ibunet.recipes import Recipe

# Nominal voxels of patches per second. Lengths follow from these and not from a stopwatch, so
# that one command always trains one model.
_VOXELS_PER_SECOND = {"cpu": 1.2e5, "mps": 1e6, "cuda": 5e7}
_DEFAULT_SECONDS = {"cpu": 1800, "mps": 3600, "cuda": 4 * 3600}
_WORTH_COMPILING_SECONDS = {"cpu": 1200, "cuda": 120}
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def default_steps(recipe: Recipe, plan: Plan, cases: int, device: torch.device) -> int:
    """More for more scans, and for scans of many patches; fewer on a slow device."""
    if recipe.steps:
        return recipe.steps
    patches = max(1.0, plan.batch_size * math.prod(plan.median_shape) / plan.batch_voxels)
    wanted = min(max(375 * cases * math.sqrt(patches), 3000), 100_000)
    affordable = _DEFAULT_SECONDS[device.type] / _nominal_seconds(plan, device)
    return int(round(max(300, min(wanted, affordable)), -2))


def worth_compiling(settings: Settings, device: torch.device) -> bool:
    """Whether the run is long enough to repay `torch.compile`."""
    if has_triton(device) or (device.type == "cpu" and not has_bfloat16(device)):
        return False  # our own kernels run there, and the compiler would go without them
    seconds = settings.seconds or (
        (settings.steps or 0) * settings.networks * _nominal_seconds(settings.plan, device)
    )
    return seconds >= _WORTH_COMPILING_SECONDS.get(device.type, math.inf)


def parse_duration(text: str) -> float:
    """Seconds, from such as "90s", "30m", "1.5h" or "1h30m"."""
    part = r"\s*(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?)\s*"
    seconds = sum(float(n) * _UNITS[unit[0]] for n, unit in re.findall(part, text.lower()))
    if not re.fullmatch(f"(?:{part})+", text.lower()) or seconds <= 0:
        raise IbunetError(f"{text!r} is not a duration.", "Write it as 90s, 30m, 1.5h or 1h30m.")
    return seconds


def _nominal_seconds(plan: Plan, device: torch.device) -> float:
    return plan.batch_voxels / _VOXELS_PER_SECOND[device.type]
