"""Index arithmetic: strides, and grids over which several tensors are walked together."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.language import Builder, Index, Var
from flowengine.ops.sizes import Dim, Dims, minimum, product


def strides_of(dims: Dims) -> Dims:
    """The strides of a contiguous tensor, in elements."""
    return tuple(product(dims[axis + 1 :]) for axis in range(len(dims)))


def broadcast_strides(dims: Dims, target: Dims, own: Dims | None = None) -> Dims:
    """The strides with which a tensor is read as one of shape `target`.

    `own` are its strides, unless it is contiguous.
    """
    strides: list[Dim] = [0] * (len(target) - len(dims))
    own = strides_of(dims) if own is None else own
    for dim, stride, wanted in zip(dims, own, target[len(strides) :], strict=True):
        # An extent that is not known to be the target's may turn out to be 1.
        strides.append(stride if dim == wanted != 1 else stride * minimum(dim - 1, 1))
    return tuple(strides)


def unravel(flat: Var, extents: Sequence[Index]) -> list[Var]:
    """The indices of a flat position. `extents` are those of all axes but the first."""
    indices = []
    for extent in reversed(extents):
        divisor = max(extent, 1) if isinstance(extent, int) else extent
        indices.append(flat % divisor)
        flat = flat // divisor
    return [flat, *reversed(indices)]


def ravel(indices: Sequence[Var], extents: Sequence[Index]) -> Var:
    """The inverse of `unravel`."""
    flat, *others = indices
    for index, extent in zip(others, extents, strict=True):
        flat = flat * extent + index
    return flat


def split_spans(item: Var, width: Index) -> list[Var]:
    """The row and the span of an item, where each row of `width` is cut into the target's spans."""
    span = item.k.target.span
    return unravel(item, [(width + (span - 1)) // span])


@dataclass(frozen=True)
class Grid:
    """An iteration space over several tensors: its extents, and each tensor's strides along them.

    The axes are in row-major order.
    """

    extents: Dims
    strides: tuple[Dims, ...]

    @staticmethod
    def merged(extents: Dims, *strides: Dims) -> "Grid":
        """The same grid with neighbouring axes merged wherever possible. It keeps at least one."""
        axes: list[tuple[Dim, Dims]] = []
        for axis, extent in enumerate(extents):
            steps = tuple(tensor[axis] for tensor in strides)
            if axes and axes[-1][1] == tuple(step * extent for step in steps):
                axes[-1] = (axes[-1][0] * extent, steps)
            elif extent != 1:
                axes.append((extent, steps))
        axes = axes or [(1, (0,) * len(strides))]
        per_tensor = zip(*(steps for _, steps in axes), strict=True)
        return Grid(tuple(extent for extent, _ in axes), tuple(per_tensor))

    @property
    def size(self) -> Dim:
        return product(self.extents)

    def offsets(self, k: Builder, flat: Var) -> list[Var]:
        """Where each tensor's element is at a flat position."""
        indices = unravel(flat, [k.size(extent) for extent in self.extents[1:]])
        return [dot(k, indices, strides) for strides in self.strides]


def dot(k: Builder, indices: Sequence[Var], strides: Dims) -> Var:
    """The offset of an element: the sum of its indices times the strides."""
    terms = (index * k.size(stride) for index, stride in zip(indices, strides, strict=True))
    return sum(terms, k.var(0))
