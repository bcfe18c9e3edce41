"""Evidence that a mask value without a name means different structures on the two sides."""

from collections import Counter

import numpy as np

from ibunet.errors import IbunetError
from ibunet.volumes.volume import Array, bounding_box, box_shape, enclosing

Confusion = Counter[tuple[int, int]]  # voxel counts by predicted and reference value
_SAMPLE_SIZE = 2**17
_MAX_OWN_DICE, _MIN_OTHER_DICE = 0.05, 0.5


def count_value_pairs(predicted: Array, reference: Array) -> Confusion:
    """Return the confusion of two masks on one grid, estimated from a regular sample."""
    box = enclosing([bounding_box(predicted), bounding_box(reference)])
    step = max(1, round((np.prod(box_shape(box)) / _SAMPLE_SIZE) ** (1 / 3)))
    first, second = (
        m[box][::step, ::step, ::step].astype(np.int64) for m in (predicted, reference)
    )
    keys, counts = np.unique(first << 32 | second, return_counts=True)
    return Counter(
        {divmod(k, 2**32): n * step**3 for k, n in zip(keys.tolist(), counts.tolist(), strict=True)}
    )


def require_same_values(confusion: Confusion) -> None:
    """Raise if a predicted value misses its own reference value, and coincides with another."""
    predicted: Counter[int] = Counter()
    reference: Counter[int] = Counter()
    for (value, other), count in confusion.items():
        predicted[value] += count
        reference[other] += count

    def get_dice(value: int, other: int) -> float:
        return 2 * confusion[value, other] / max(1, predicted[value] + reference[other])

    for value, other in sorted(pair for pair in confusion if all(pair) and pair[0] != pair[1]):
        own_dice = max(get_dice(value, value), get_dice(other, other))
        if own_dice < _MAX_OWN_DICE and get_dice(value, other) > _MIN_OTHER_DICE:
            raise IbunetError(
                f"The predicted value {value} coincides with the reference value {other} (Dice "
                f"{get_dice(value, other):.2f}), so the two sides number their labels differently.",
                "Name the values of each side in a dataset.json beside its masks. If the values do "
                "mean the same, name them in order with --structure.",
            )
