"""Random windows, resizes and pads, against ONNX Runtime or the standard's own formulas."""

import itertools
import math
from fractions import Fraction

import numpy as np

from tests.support.nets import peer
from tests.support.trials import by_reference, generated

SAME = ("SAME_UPPER", "SAME_LOWER")


class Geometry:
    """A random window, and the extents of an input that it fits."""

    def __init__(self, t, widest_pad):
        self.rank = rank = t.choice([1, 1, 2, 2, 3])
        self.kernel, self.strides = (t.integers(rank, 1, 5 - rank) for _ in range(2))
        self.dilations = t.integers(rank, 1, t.choice([1, 3]))
        self.reach = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        self.auto_pad = t.choice([None, None, None, "VALID", *SAME])
        self.pads = [t.randint(0, widest_pad(n)) * (not self.auto_pad) for n in self.reach * 2]
        least = [n - sum(self.pads[axis::rank]) for axis, n in enumerate(self.reach)]
        self.extents = [max(n * (self.auto_pad not in SAME), 1) + t.randint(0, 5) for n in least]

    def attributes(self):
        pads = None if self.auto_pad else self.pads
        return {k: vars(self)[k] for k in ("strides", "dilations", "auto_pad")} | {"pads": pads}

    def taps(self, axis, rounds_up=False):
        """The positions under each window as (outputs, kernel), and where the padding ends."""
        extent, stride, reach = self.extents[axis], self.strides[axis], self.reach[axis]
        before, after = self.pads[axis :: self.rank]
        if self.auto_pad in SAME:
            total = max((math.ceil(extent / stride) - 1) * stride + reach - extent, 0)
            before = (total + (self.auto_pad == "SAME_LOWER")) // 2
            after = total - before
        steps = (extent + before + after - reach) / stride
        starts = np.arange((math.ceil if rounds_up else math.floor)(steps) + 1) * stride - before
        starts = starts[starts < extent] if rounds_up else starts
        return starts[:, None] + np.arange(0, reach, self.dilations[axis]), extent + after

    def windows(self, rounds_up=False):
        """The output's extents, and each window's taps, real cells and count with the padding."""
        axes = [self.taps(axis, rounds_up) for axis in range(self.rank)]
        found = []
        for rows in itertools.product(*(taps for taps, _ in axes)):
            real = [(row >= 0) & (row < n) for row, n in zip(rows, self.extents, strict=True)]
            cells = np.ix_(*(row[inside] for row, inside in zip(rows, real, strict=True)))
            padded = math.prod((row < end).sum() for row, (_, end) in zip(rows, axes, strict=True))
            found.append((np.ix_(*real), cells, padded))
        return [len(taps) for taps, _ in axes], found


def pool(t, operator, x_of, reduce, outputs=1, **attributes):
    """By the formulas, since ONNX Runtime leaves dilations out of SAME, and refuses wide pads."""
    g, rounds_up = Geometry(t, lambda reach: reach - 1), t.flip()
    x = x_of(t.randint(1, 2), t.randint(1, 3), *g.extents)
    shape, windows = g.windows(rounds_up)
    if any(x[..., *cells].size == 0 for _, cells, _ in windows):
        return  # the standard gives no value to a dilated window that steps over the whole input
    parts = zip(*(reduce(x, cells, padded) for _, cells, padded in windows), strict=True)
    expect = [np.stack(part, -1).reshape(*x.shape[:2], *shape) for part in parts]
    attributes |= g.attributes() | {"kernel_shape": g.kernel, "ceil_mode": int(rounds_up)}
    t.add(operator, t.data(x), expect=expect[:outputs], outputs=outputs, **attributes)


def under(x, cells):
    return x[..., *cells].reshape(*x.shape[:2], -1)


@generated(100, on_opencl=True)
def test_average_pool(t):
    counts_padding = t.randint(0, 1)

    def mean(x, cells, padded):
        values = under(x, cells)
        return [values.sum(-1) / np.float32(padded if counts_padding else values.shape[-1])]

    pool(t, "AveragePool", t.floats, mean, count_include_pad=counts_padding)


@generated(100)
def test_max_pool_and_its_indices(t):
    dtype, order = t.choice(["float32", "float32", "float16", "int8", "uint8"]), t.randint(0, 1)
    values = {"int8": [-128, -3, -1], "uint8": [0, 1, 200]}.get(dtype, [-np.inf, -2, -1, 0.5])

    def first_peak(x, cells, _):
        within = np.arange(x[0, 0].size).reshape(x.shape[2:], order="CF"[order])
        planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2]) * within.size
        return under(x, cells).max(-1), planes + within[cells].ravel()[under(x, cells).argmax(-1)]

    def tied(*shape):
        return t.among(values, shape, dtype)

    pool(t, "MaxPool", tied, first_peak, t.randint(1, 2), storage_order=order)


@generated(40)
def test_lp_pool(t):
    p = t.randint(1, 3)
    pool(t, "LpPool", t.floats, lambda x, at, _: [np.linalg.norm(under(x, at), p, -1)], p=p)


def convolution_operands(t, g):
    """The input, the weights as (groups, inputs, filters, *kernel), and a bias or None."""
    groups, depth, filters = t.integers(3, 1, 3)
    x, bias = t.floats(t.randint(1, 2), groups * depth, *g.extents), t.floats(groups * filters)
    return x, t.floats(groups, depth, filters, *g.kernel), bias if t.flip() else None


def add_convolution(t, operator, x, weights, bias, y, **attributes):
    y = y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))
    operands = t.data(x, [1]), t.either(weights), None if bias is None else t.either(bias)
    kernel = weights.shape[2:] if t.flip() else None
    t.add(operator, *operands, expect=y.astype("float32"), kernel_shape=kernel, **attributes)


@generated(80)
def test_convolution(t):
    """By the formula, since ONNX Runtime refuses SAME with dilations."""
    g = Geometry(t, lambda reach: reach + 2)
    x, w, bias = convolution_operands(t, g)
    shape, windows = g.windows()
    grouped = x.reshape(len(x), *w.shape[:2], 1, *g.extents).astype("float64")
    summed = (2, *range(4, 4 + g.rank))
    pixels = [(grouped[..., *cells] * w[..., *taps]).sum(summed) for taps, cells, _ in windows]
    y = np.stack(pixels, -1).reshape(len(x), -1, *shape)
    weights = w.swapaxes(1, 2).reshape(-1, w.shape[1], *g.kernel)
    add_convolution(t, "Conv", x, weights, bias, y, group=len(w), **g.attributes())


@generated(100, on_opencl=True)
def test_transposed_convolution(t):
    """Each pixel adds a copy of the kernel to a full result, from which the pads are cut."""
    g = Geometry(t, lambda reach: reach + 1)
    g.extents = t.integers(g.rank, 1, 5)
    x, w, bias = convolution_operands(t, g)
    strides, extents = np.array(g.strides), np.array(g.extents)
    extra = [t.randrange(max(pair)) for pair in zip(g.strides, g.dilations, strict=True)]
    extra = extra if t.flip() else None
    whole = (extents - 1) * strides + g.reach + (extra or 0)
    first, sizes = np.array(g.pads[: g.rank]), whole - g.pads[: g.rank] - g.pads[g.rank :]
    asked = [max(int(n) + t.randint(-3, 1), 1) for n in whole] if t.flip(0.3) else None
    if asked or g.auto_pad in SAME:
        sizes = np.array(asked or extents * strides)
        first = (np.maximum(whole - sizes, 0) + (g.auto_pad != "SAME_UPPER")) // 2
    if sizes.min() < 1:
        return
    full = np.zeros((len(x), len(w), w.shape[2], *np.maximum(whole, first + sizes)))
    grouped = x.reshape(len(x), *w.shape[:2], *g.extents).astype("float64")
    for tap in np.ndindex(*g.kernel):
        start = np.multiply(tap, g.dilations)
        places = map(slice, start, start + (extents - 1) * strides + 1, strides)
        full[..., *places] += np.einsum("ngc...,gcf->ngf...", grouped, w[..., *tap])
    y = full[..., *map(slice, first, first + sizes)].reshape(len(x), -1, *sizes)
    attributes = g.attributes() | {"output_padding": extra, "output_shape": asked, "group": len(w)}
    add_convolution(t, "ConvTranspose", x, w.reshape(-1, *w.shape[2:]), bias, y, **attributes)


MAPPINGS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
SCALES = [0.25, 0.5, 0.6, 0.75, 1, 1.25, 1.3, 4 / 3, 1.5, 2, 3, 4]


@generated(20, opsets=[7, 9, 10])
def test_resize_before_it_had_mappings(t):
    x, mode = t.floats(1, 2, *t.integers(2, 4, 7)), t.choice([None, "nearest", "linear"])
    scales = [1.0, 1.0, *(float(t.choice(SCALES[4 * (t.opset < 10) :])) for _ in range(2))]
    if t.opset < 9:
        t.add("Upsample", t.data(x), scales=scales, mode=mode)
    else:
        operator = "Upsample" if t.opset == 9 else "Resize"
        t.add(operator, t.data(x), t.either(scales, "float32"), mode=mode)


def add_resize(t, x, axes, **attributes):
    """Along `axes`, by scales or by sizes, with a random mapping."""
    newest = ["tf_half_pixel_for_nn"] * (t.opset == 11)
    if t.opset >= 19 and "mode" in attributes:  # both oracles miss its ties: see the exact test
        newest.append("half_pixel_symmetric")
    mapping = attributes["coordinate_transformation_mode"] = t.choice(MAPPINGS + newest)

    def expect(model, feed):
        """ONNX Runtime skips an axis that keeps its extent, even if it is scaled or cropped."""
        [y] = (outputs := peer(model, feed)).values()
        may_move = mapping == "tf_crop_and_resize" or attributes.get("keep_aspect_ratio_policy")
        is_skipped = may_move and any(y.shape[axis] == x.shape[axis] for axis in axes)
        return by_reference(model, feed) if is_skipped and mapping != "align_corners" else outputs

    listed = t.sample(axes, len(axes)) if t.opset >= 18 and t.flip() else range(x.ndim)
    if isinstance(listed, list):
        attributes["axes"] = listed
    roi = scales = np.zeros(0, "float32") if t.opset < 13 else None
    if mapping == "tf_crop_and_resize":
        starts = [t.choice([-0.25, 0, 0.125, 0.5]) if axis in axes else 0 for axis in listed]
        ends = [t.choice([0.25, 0.75, 1, 1.5]) if axis in axes else 1 for axis in listed]
        roi, attributes["extrapolation_value"] = t.either(starts + ends, "float32"), 7.0
    if t.flip():
        scales = t.either([t.choice(SCALES) if axis in axes else 1 for axis in listed], "float32")
        t.add("Resize", t.data(x), roi, scales, expect=expect, **attributes)
        return
    sizes = [t.randint(1, 12) if axis in axes else x.shape[axis] for axis in listed]
    if isinstance(listed, list):
        attributes["keep_aspect_ratio_policy"] = t.choice([None, "not_larger", "not_smaller"])
    t.add("Resize", t.data(x), roi, scales, t.either(sizes), expect=expect, **attributes)


@generated(40, opsets=[11, 13, 18, 19])
def test_nearest_resize_and_its_ties(t):
    shape = t.integers(t.randint(1, 4), 4, 8)
    x = np.arange(math.prod(shape)).reshape(shape).astype(t.choice(["float32", "int32", "uint8"]))
    axes = t.sample(range(x.ndim), t.randint(1, min(x.ndim, 2)))
    add_resize(t, x, axes, nearest_mode=t.choice([None, *ROUNDINGS]))


@generated(120, on_opencl=True)
def test_nearest_resize_is_exact(t):
    """In fractions, since ONNX Runtime's rounded scale takes pixel 6, not 7, from 14 down to 2."""
    old, new = t.choice([7, 9, 10, 14, 22, 26, 28, 36]), t.choice([2, 4, 6, 10, 21, 26, 28, 39])
    scale, policy = Fraction(new, old), t.choice([None, "not_larger"])
    target = None, t.either([new])
    if t.flip(0.3):
        scale, policy = Fraction(t.choice([2, 3, 5, 6]), 4), None
        new, target = int(old * scale), [t.either([float(scale)], "float32")]
    half, rounding = Fraction(1, 2), t.choice(ROUNDINGS)
    shifts = {"asymmetric": 0, "half_pixel": half / scale - half}
    shifts["half_pixel_symmetric"] = shifts["half_pixel"] + (old - new / scale) / 2
    mapping, shift = t.choice(list(shifts.items()))
    rules = [lambda p: math.ceil(p - half), lambda p: math.floor(p + half), math.floor, math.ceil]
    pixels = [rules[ROUNDINGS.index(rounding)](i / scale + shift) for i in range(new)]
    x, options = (
        t.floats(old),
        {"coordinate_transformation_mode": mapping, "nearest_mode": rounding},
    )
    options |= {"keep_aspect_ratio_policy": policy, "expect": x[np.clip(pixels, 0, old - 1)]}
    t.add("Resize", t.data(x), None, *target, **options)


@generated(20, opsets=[11, 13, 18, 19])
def test_interpolating_resize(t):
    x, attributes = t.floats(t.randint(1, 2), 2, *t.integers(2, 4, 8)), {"mode": "linear"}
    if t.flip():
        attributes = {"mode": "cubic", "cubic_coeff_a": t.choice([None, -0.5])}
        attributes["exclude_outside"] = t.randint(0, 1)
    if t.opset >= 18:
        attributes["antialias"] = t.randint(0, 1)
    add_resize(t, x, [2, 3], **attributes)


@generated(50, opsets=[10, 11, 19])
def test_pad(t):
    """NumPy pads what cropping leaves. ONNX Runtime refuses to reflect more than an axis holds."""
    mode = t.choice(["constant", "reflect", "edge", "wrap"][: 3 + (t.opset >= 19)])
    dtype = t.choice(["float32", "int64", "uint8", "float64"]) if t.opset >= 11 else "float32"
    x = (abs(t.floats(*t.integers(t.randint(1, 3), 1, 4))) * 30).astype(dtype)
    has_axes = t.opset >= 18 and t.flip()
    axes = t.sample(range(x.ndim), t.randint(1, x.ndim)) if has_axes else range(x.ndim)
    pads = np.zeros((x.ndim, 2), "int64")
    pads[axes] = [[t.choice([-2, -1, 0, 0, 1, 2, 9]) for _ in range(2)] for _ in axes]
    cuts = np.maximum(-pads, 0)
    if np.any(x.shape - cuts.sum(1) < (mode != "constant")):
        return
    fill = {"constant_values": 2**40 + 1 if dtype == "int64" else 3} if mode == "constant" else {}
    kept = x[*map(slice, cuts[:, 0], x.shape - cuts[:, 1])]
    options = {"mode": mode, "expect": np.pad(kept, np.maximum(pads, 0), mode, **fill)}
    widths = pads[axes].T.ravel()
    if t.opset < 11:
        t.add("Pad", t.data(x), pads=widths.tolist(), value=3.0, **options)
        return
    value = t.either(fill["constant_values"], dtype) if fill else None
    named = t.either([t.axis(axis, x.ndim) for axis in axes]) if has_axes else None
    t.add("Pad", t.data(x), t.either(widths), value, named, **options)


@generated(24, opsets=[16, 20], tolerance=2e-5)
def test_grid_sample(t):
    rank, mode = t.choice([2, 2, 3]) if t.opset >= 20 else 2, t.choice(["linear", "nearest"])
    mode = "cubic" if rank == 2 and t.flip(0.3) else mode
    x, shape = t.floats(2, 2, *t.integers(rank, 1, 5)), (2, *t.integers(rank, 2, 3), rank)
    # Eighths fall on edges and ties, with no rounding to decide the side.
    grid = t.among(np.arange(-24, 25) / 8, shape, "float32") if t.flip() else t.floats(*shape)
    t.add(
        "GridSample",
        t.data(x),
        t.data(grid) if t.flip(0.7) else grid,
        mode=f"bi{mode}" if t.opset < 20 and mode != "nearest" else mode,
        padding_mode=t.choice(["zeros", "border", "reflection"]),
        align_corners=t.randint(0, 1),
    )


@generated(16)
def test_infinity_stays_in_its_own_pixels(t):
    """No weight of zero carries it to another channel, or into GridSample's padding."""
    x = t.floats(2, 2, 3, 3)
    x[1, 1] = x[0, 0, 0, 0] = np.inf
    if t.flip():
        scales, mode = t.either([1, 1, 1, 1], "float32"), t.choice(["linear", "cubic"])
        t.add("Resize", t.data(x), None, scales, mode=mode, expect=x)
    else:
        grid, mode = np.full((2, 1, 1, 2), 9, "float32"), t.choice(["nearest", "linear", "cubic"])
        t.add("GridSample", t.data(x), grid, mode=mode, expect=np.zeros((2, 2, 1, 1), "float32"))
