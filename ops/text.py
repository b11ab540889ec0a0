"""How a tensor of strings is held in tensors of numbers, which every device can move.

The *table* is a uint8 vector with each distinct string in UTF-8, followed by a byte that UTF-8
never uses. The *codes* are an int64 tensor of the strings' shape, and say where each starts in the
table. A table starts with the empty string, so padding with zeros gives empty strings.
"""

import numpy as np

from flowengine.ops.types import INT64, Array, DType

TEXT: DType = np.dtype(object)  # an array of Python's `str`
TABLE: DType = np.dtype("uint8")
_END = b"\xff"


def encode(strings: Array) -> tuple[Array, Array]:
    """The codes and the table."""
    table, starts = bytearray(_END), {"": 0}
    items = strings.ravel().tolist()
    for string in items:
        if string not in starts:
            starts[string] = len(table)
            table += string.encode() + _END
    codes = np.fromiter(map(starts.__getitem__, items), INT64, len(items))
    return codes.reshape(strings.shape), np.frombuffer(table, TABLE)


def decode(codes: Array, table: Array) -> Array:
    data, starts = table.tobytes(), codes.ravel().tolist()
    strings = {start: data[start : data.index(_END, start)].decode() for start in set(starts)}
    return np.fromiter(map(strings.__getitem__, starts), TEXT, len(starts)).reshape(codes.shape)
