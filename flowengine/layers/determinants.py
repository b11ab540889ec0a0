"""Determinants, and the adjugate that is made of them. They run on the host, in NumPy."""

import numpy as np

from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, TensorType, may_equal, require


def determinant(x: Value) -> Value:
    """Of each matrix in the last two axes."""
    require(x.rank >= 2 and may_equal(*x.dims[-2:]), f"needs square matrices, got {x.type}")
    return on_host("determinant", _determinant, [x], [TensorType(x.dtype, x.dims[:-2])])[0]


def _determinant(matrices: Array) -> list[Array]:
    return [np.linalg.det(matrices)]


def adjugate(x: Value) -> Value:
    """The transposed cofactors, which unlike the inverse exist for singular matrices too."""
    require(may_equal(x.dims[-1], x.dims[-2]), "only a square matrix has an adjoint")
    return on_host("adjugate", _adjugate, [x], [x.type])[0]


def _adjugate(matrices: Array) -> list[Array]:
    if matrices.shape[-1] != matrices.shape[-2]:
        raise InputError("only a square matrix has an adjoint")
    cofactors = np.empty(matrices.shape)
    for row, column in np.ndindex(*matrices.shape[-2:]):
        minor = np.delete(np.delete(matrices, row, -2), column, -1).astype(float)
        cofactors[..., column, row] = (-1) ** (row + column) * np.linalg.det(minor)
    return [cofactors if matrices.dtype.kind == "f" else cofactors.round()]
