"""Vectors of float32 for Numba, whose own vectoriser keeps no sums in registers.

Places in memory are counted in floats from address zero, as `place` gives them.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 16  # a cache line; the compiler splits it into the registers that there are
_FLOAT, _INDEX = ir.FloatType(), ir.IntType(32)
_FLOATS = ir.VectorType(_FLOAT, LANES)


class _Vector(types.Type):
    pass


_VECTOR = _Vector("vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def place(tensor: torch.Tensor) -> int:
    """Of a float32 tensor's first value."""
    return tensor.data_ptr() // 4


def _pointer(builder: Any, at: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.mul(at, at.type(4)), kind.as_pointer())


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(None), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)(None))


@intrinsic
def load(_, at):
    """The vector that begins at a place."""

    def build(_, builder, __, arguments):
        return builder.load(_pointer(builder, arguments[0], _FLOATS), align=4)

    return _VECTOR(types.intp), build


@intrinsic
def load_one(_, at):
    """The value at a place, in every lane."""

    def build(_, builder, __, arguments):
        return _spread(builder, builder.load(_pointer(builder, arguments[0], _FLOAT)))

    return _VECTOR(types.intp), build


@intrinsic
def store(_, at, vector):
    """Write a vector from a place on."""

    def build(_, builder, __, arguments):
        builder.store(arguments[1], _pointer(builder, arguments[0], _FLOATS), align=4)

    return types.void(types.intp, _VECTOR), build


@intrinsic
def full(_, number):
    """A number in every lane."""
    return _VECTOR(types.float32), lambda _, builder, __, arguments: _spread(builder, *arguments)


@intrinsic
def fma(_, a, b, c):
    """a·b + c."""

    def build(_, builder, __, arguments):
        product = builder.fmul(*arguments[:2], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), build
