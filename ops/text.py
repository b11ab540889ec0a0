"""How a tensor of strings is held in tensors of numbers, which every device can move.

The *table* is a uint8 vector with strings in UTF-8, each followed by a byte that UTF-8
never uses. The *codes* are an int64 tensor of the strings' shape, and say where each starts in the
table. A table starts with the empty string, so padding with zeros gives empty strings.
"""

import numpy as np

from flowengine.ops.types import INT64, Array, DType

TEXT: DType = np.dtype(object)  # an array of Python's `str`
TABLE: DType = np.dtype("uint8")
_END = b"\xff"
_ESCAPED_END = _END.decode(errors="surrogateescape")  # so that one call converts a whole table
_BYTES_FOR_A_CODE = 64  # with more than this in the table, it is quicker to decode only some


def encode(strings: Array) -> tuple[Array, Array]:
    """The codes and the table. Raises TypeError or ValueError for what is not valid text."""
    items = strings.ravel().tolist()
    "".join(items).encode()  # which refuses the surrogates that the next line would let pass
    data = _ESCAPED_END.join(["", *items, ""]).encode(errors="surrogateescape")
    table = np.frombuffer(data, TABLE)
    return _starts(table)[1:].reshape(strings.shape), table


def decode(codes: Array, table: Array) -> Array:
    data = table.tobytes()
    if len(data) > _BYTES_FOR_A_CODE * codes.size:
        some = [data[start : data.index(_END, start)].decode() for start in codes.ravel().tolist()]
        return np.array(some, TEXT).reshape(codes.shape)
    strings = np.array(data.decode(errors="surrogateescape").split(_ESCAPED_END), TEXT)
    return strings[_starts(table).searchsorted(codes.ravel())].reshape(codes.shape)


def _starts(table: Array) -> Array:
    return np.concatenate([[0], np.flatnonzero(table[:-1] == _END[0]) + 1], dtype=INT64)
