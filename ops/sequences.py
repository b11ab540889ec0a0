"""How a list of arrays of any shapes is held in three vectors, which every device can move.

They are all the arrays' elements, all their extents, and the rank of each array.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from flowengine.ops.types import INT64, Array, DType


def pack(arrays: Sequence[Array], dtype: DType) -> list[Array]:
    elements = np.concatenate([np.empty(0, dtype), *map(np.ravel, arrays)])
    extents = np.array([extent for array in arrays for extent in array.shape], INT64)
    return [elements, extents, np.array([array.ndim for array in arrays], INT64)]


def unpack(elements: Array, extents: Array, ranks: Array) -> list[Array]:
    """The arrays are views of `elements`."""
    unread, start, arrays = iter(extents.tolist()), 0, []
    for rank in ranks.tolist():
        shape = tuple(itertools.islice(unread, rank))
        arrays.append(elements[start : start + math.prod(shape)].reshape(shape))
        start += arrays[-1].size
    return arrays
