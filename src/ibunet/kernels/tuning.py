"""Choosing by trial, as cuDNN does, since what is fastest differs from card to card."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

Way = TypeVar("Way")
_TRIALS, _TOLERANCE = 5, 0.02


def fastest(work: Callable[[Way | None], Tensor], ways: Sequence[Way]) -> Way | None:
    """The way in which `work` ends soonest. None is the plain one, whose result all must give."""
    plain = work(None).float()

    def seconds(way: Way | None) -> float:
        try:
            error = (work(way) - plain).norm()
        except OutOfResources:  # the card has too little shared memory
            return math.inf
        return _seconds(lambda: work(way)) if error <= _TOLERANCE * plain.norm() else math.inf

    return min([None, *ways], key=seconds)


def _seconds(work: Callable[[], Tensor]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TRIALS + 1)]
    for mark in marks:
        work()
        mark.record()
    marks[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1000
