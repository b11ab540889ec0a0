"""The most that a model may ask for. Each is far above what real models need.

They let a damaged file of a few bytes be refused at once, where it could take hours or all memory.
"""

from flowengine.ops.errors import UnsupportedError

RANK = 32
TENSOR_BYTES = 1 << 40
SPARSE_BYTES = 1 << 30  # of all sparse constants, once they are dense
NODES = 200_000  # with each call of a function counted as its body, and loops as written out
DEPTH = 24  # of subgraphs and functions within each other

# Past these, constants are not folded at load, but computed in each run.
FOLDED_GROWTH = 1 << 18  # the elements that one result may have beyond its operands'
FOLDED_TOTAL = 1 << 26  # the elements that all results may have beyond their largest operands'
FOLDED_WORK = 1 << 34  # the operations for one result


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UnsupportedError(f"{what} is {count}, and the limit is {limit}")
