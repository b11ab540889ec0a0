"""Empty tensors, scalars, extreme numbers, ties, and operands that come from data."""

import math

import numpy as np
import pytest
from onnx import helper

import flowengine as fe
from tests.support.nets import Net, assert_matches, peer
from tests.support.trials import Input, Trials, by_reference, generated

INF, NAN, END = np.inf, np.nan, 2**63 - 1
SPECIAL = [NAN, INF, -INF, 0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, 20]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
MOVED = ["float32", "float16", "float64", "int64", "int32", "uint8", "bool"]


def any_shape(t, least_rank=0):
    return [t.choice([0, 1, 1, 2, 3, 3, 5, 17]) for _ in range(t.randint(least_rank, 3))]


def full_shape(t):
    return t.integers(t.randint(1, 3), 1, 4)


def broadcast_pair(t):
    shape = any_shape(t)
    other = [t.choice([n, n, 1]) for n in shape[t.randint(0, len(shape)) :]]
    return t.sample([shape, other], 2)


def extremes(dtype):
    limits = np.iinfo(dtype)
    near = [limits.min, limits.min + 1, limits.max, limits.max - 1, 2**31, 2**32 + 1, 2**53 + 1]
    return [n for n in (*near, -(2**40), -7, -2, -1, 0, 1, 2, 7) if limits.min <= n <= limits.max]


def distinct(t, shape, dtype=None):
    """Neighbours differ, and 64-bit integers do not survive a trip through floats."""
    dtype, count = dtype or t.choice(MOVED), math.prod(shape)
    values = t.numbers.permutation(count).reshape(shape) + 2**60 * (dtype == "int64")
    return np.asarray(values % 2 if dtype == "bool" else values).astype(dtype)


def computed(function, *operands, dtype=None):
    with np.errstate(all="ignore"):
        return np.asarray(function(*operands)).astype(dtype or operands[0].dtype)


UNARY = {
    **{name: getattr(np, name.lower()) for name in ("Abs", "Ceil", "Floor", "Sqrt", "Exp", "Log")},
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{name: getattr(np, name.lower()) for name in ("Asin", "Acos", "Atan", "Asinh", "Acosh")},
    "Atanh": np.atanh,
    "Neg": np.negative,
    "Sign": np.sign,
    "Round": np.rint,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x: np.where(x < 0, x * 0.01, x),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Selu": lambda x: 1.05070102 * np.where(x <= 0, 1.67326319 * np.expm1(x), x),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Shrink": lambda x: np.where(abs(x) > 0.5, x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "HardSigmoid": lambda x: np.clip(x * 0.2 + 0.5, 0, 1),
    "ThresholdedRelu": lambda x: np.where(x > 1, x, 0),
}


@generated(160, tolerance=1e-6, on_opencl=True)
def test_functions_of_nan_and_infinity(t):
    x = t.among(SPECIAL[:-1], any_shape(t), t.choice(["float32", "float32", "float64"]))
    operator = t.choice([*UNARY, "IsNaN", "IsInf"])
    x = x.astype("float32") if operator == "Celu" else x
    if operator in UNARY:
        t.add(operator, t.data(x), expect=computed(UNARY[operator], x))
    else:
        t.add(operator, t.data(x), expect=getattr(np, operator.lower())(x))


COMPARISONS = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
ARITHMETIC = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
}


def operands(t, *arrays):
    """Some are constants, which passes fold and fuse."""
    return [t.data(array) if t.flip(0.7) else array for array in arrays]


@generated(160, tolerance=1e-6, on_opencl=True)
def test_arithmetic_with_nan_and_infinity(t):
    dtype = t.choice(["float32", "float32", "float64"])
    a, b = (t.among(SPECIAL, shape, dtype) for shape in broadcast_pair(t))
    functions = ARITHMETIC | COMPARISONS | {"Div": np.divide, "Pow": np.power, "Mod": np.fmod}
    operator = t.choice(list(functions))
    expect = computed(functions[operator], a, b, dtype="bool" if operator in COMPARISONS else None)
    t.add(operator, *operands(t, a, b), expect=expect, fmod=1 if operator == "Mod" else None)


@generated(200, on_opencl=True)
def test_integers_at_the_ends_of_their_range(t):
    dtype = t.choice([*INTEGERS, "int32", "int64", "int64"])
    a, b = (t.among(extremes(dtype), shape, dtype) for shape in broadcast_pair(t))
    bitwise = {f"Bitwise{n}": getattr(np, f"bitwise_{n.lower()}") for n in ("And", "Or", "Xor")}
    operator, function = t.choice(list((ARITHMETIC | COMPARISONS | bitwise).items()))
    expect = computed(function, a, b, dtype="bool" if operator in COMPARISONS else None)
    t.add(operator, *operands(t, a, b), expect=expect)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


DIVISIONS = [
    ("Div", None, truncated),
    ("Mod", None, lambda a, b: a % b),
    ("Mod", 1, lambda a, b: a - truncated(a, b) * b),
]


@generated(100, on_opencl=True)
def test_the_direction_of_integer_division(t):
    """By Python's integers, since ONNX Runtime takes 64-bit remainders by way of floats."""
    dtype, (first, second) = t.choice([*INTEGERS, "int32", "int64"]), broadcast_pair(t)
    a = t.among([n for n in extremes(dtype) if n == 0 or n != np.iinfo(dtype).min], first, dtype)
    b = t.among([n for n in extremes(dtype) if n], second, dtype)
    operator, fmod, function = t.choice(DIVISIONS)
    exact = np.frompyfunc(function, 2, 1)(a.astype(object), b.astype(object))
    t.add(operator, *operands(t, a, b), expect=np.array(exact, dtype), fmod=fmod)


@generated(40)
def test_shifts(t):
    dtype, (first, second) = t.choice(INTEGERS[1::2]), broadcast_pair(t)
    a = t.among(extremes(dtype), first, dtype)
    count = t.among([0, 1, 5, 8 * a.itemsize - 1], second, dtype)
    direction, function = t.choice([("LEFT", np.left_shift), ("RIGHT", np.right_shift)])
    t.add("BitShift", *operands(t, a, count), direction=direction, expect=function(a, count))


@generated(40, tolerance=1e-6)
def test_powers_with_integer_exponents(t):
    """An odd exponent keeps the sign, even one that float32 would round to an even number."""
    exponents = [0, 1, 2, 3, 5, 2**24 + 1, 2**40, 2**60 + 1]
    dtype, (first, second) = t.choice(["float32", "float64", "int32", "int64"]), broadcast_pair(t)
    x, n = t.among([-1, 0, 1], first, dtype), t.among(exponents, second, "int64")
    t.add("Pow", *operands(t, x, n), expect=np.power(x.astype("int64"), n).astype(dtype))


@generated(120, on_opencl=True)
def test_casts(t):
    source, target = (t.choice([*INTEGERS, *MOVED]) for _ in range(2))
    values = extremes(source) if source in INTEGERS else SPECIAL
    if "float" in source and target in INTEGERS:  # what does not fit is undefined
        values = [0.5, 1.5, 2.5, 100.75, *([-0.5, -2.5, -100.75] * target.startswith("int"))]
    x, code = (
        t.among(values, any_shape(t), source),
        helper.np_dtype_to_tensor_dtype(np.dtype(target)),
    )
    t.add("Cast", *operands(t, x), to=code, expect=computed(np.asarray, x, dtype=target))


def bound(dtype, side):
    return getattr(np.iinfo(dtype), side) if dtype.kind in "iu" else {"min": -INF, "max": INF}[side]


REDUCTIONS = {
    "Sum": np.sum,
    "Prod": np.prod,
    "Max": lambda x, **how: np.max(x, initial=bound(x.dtype, "min"), **how),
    "Min": lambda x, **how: np.min(x, initial=bound(x.dtype, "max"), **how),
    "L1": lambda x, **how: np.sum(abs(x), **how),
    "SumSquare": lambda x, **how: np.sum(x * x, **how),
    "L2": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
    "LogSum": lambda x, **how: np.log(np.sum(x, **how)),
    "LogSumExp": lambda x, **how: np.log(np.sum(np.exp(x.astype("float64")), **how)),
    "Mean": lambda x, **how: np.sum(x, **how) / np.sum(np.ones_like(x), **how),
}


@generated(160, on_opencl=True)
def test_reductions(t):
    dtype = t.choice(["float32", "float32", "float64", "int32", "int64"])
    name = t.choice(list(REDUCTIONS)[: 6 if dtype in INTEGERS else None])
    values = extremes(dtype) if dtype in INTEGERS else [0.5, -1, 1, 1, 2, t.choice(SPECIAL)]
    x = t.among(values, any_shape(t), dtype)
    axes, keeps, is_noop = t.sample(range(x.ndim), t.randint(0, x.ndim)), t.flip(), t.flip()
    how = {"axis": tuple(axes) if axes or is_noop else None, "keepdims": keeps}
    given = t.either([t.axis(a, x.ndim) for a in axes], "int64") if axes or t.flip() else None
    expect = computed(lambda x: REDUCTIONS[name](x, **how), x)
    options = {"keepdims": int(keeps), "noop_with_empty_axes": int(is_noop)}
    t.add(f"Reduce{name}", t.data(x), given, expect=expect, **options)


@generated(24)
def test_a_mean_of_integers_is_exact_and_rounds_towards_zero(t):
    dtype = t.choice(INTEGERS[4:])
    x = t.among(extremes(dtype), t.integers(2, 1, 5), dtype)
    means = [truncated(sum(row), len(row)) for row in x.tolist()]
    t.add("ReduceMean", t.data(x), t.either([1]), keepdims=0, expect=np.array(means, dtype))


def tied(t, shape, has_nan=False):
    dtype = t.choice(["float32", "float32", "float16", "float64", "int32", "int64", "uint8"])
    values = extremes(dtype) if dtype in INTEGERS else SPECIAL[not has_nan :]
    return t.among(t.sample(values, 3), shape, dtype)


@generated(80)
def test_ties_in_argmax_and_argmin(t):
    shape, is_last, keeps = any_shape(t, 1), t.flip(), t.flip()
    axis, operator = t.randrange(len(shape)), t.choice(["ArgMax", "ArgMin"])
    shape[axis] += 1
    x = tied(t, shape, has_nan=True)
    found = getattr(np, operator.lower())(np.flip(x, axis) if is_last else x, axis, keepdims=keeps)
    options = {"keepdims": int(keeps), "select_last_index": int(is_last)}
    expect = shape[axis] - 1 - found if is_last else found
    t.add(operator, t.data(x), axis=t.axis(axis, x.ndim), expect=expect, **options)


@generated(80)
def test_ties_in_top_k(t):
    """Among equals the lower index wins. NaN is the largest, as it is for ArgMax."""
    x, largest = tied(t, any_shape(t, 1), has_nan=True), t.randint(0, 1)
    axis = t.randrange(x.ndim)
    k, ranks = t.randint(0, x.shape[axis]), np.unique(x, return_inverse=True)[1].reshape(x.shape)
    places = np.argsort(-ranks if largest else ranks, axis, stable=True).take(range(k), axis)
    expect = [np.take_along_axis(x, places, axis), places]
    options = {"axis": t.axis(axis, x.ndim), "largest": largest, "outputs": 2}
    t.add("TopK", t.data(x), t.either([k]), expect=expect, **options)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-INF))
    return powers / powers.sum(axis, keepdims=True)


@generated(60)
def test_masked_rows_in_softmax(t):
    """A row that is all minus infinity gives NaN, and one that is all lowest is uniform."""
    mask = t.choice([-INF, float(np.finfo("float32").min), -1e4])
    x = t.among([mask, mask, mask, 0.5, -2], any_shape(t, 1), "float32")
    axis, operator = t.randrange(x.ndim), t.choice(["Softmax", "LogSoftmax"])

    def log_softmax(x, axis):
        shifted = x - x.max(axis, keepdims=True, initial=-INF)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))

    expect = computed(softmax if operator == "Softmax" else log_softmax, x, axis)
    t.add(operator, t.data(x), axis=t.axis(axis, x.ndim), expect=expect)


@generated(32, opsets=[23, 24])
def test_masked_rows_in_attention(t):
    """A query that may see no key gives zeros."""
    batch, shared, copies, queries, keys, depth = t.integers(6, 1, 3)
    past, is_causal = t.choice([0, 0, 2]), t.randint(0, 1)
    q = t.floats(batch, shared * copies, queries, depth)
    k, v = (t.floats(batch, shared, past + keys, depth) for _ in range(2))
    leading = [t.choice([n, 1]) for n in q.shape[t.randint(0, 2) : 2]]
    visible = t.among([True, False], (*leading, queries, past + keys), "bool")
    bias = np.where(visible, 0 if (is_bool := t.flip()) else t.floats(*visible.shape), -INF)
    allowed = np.tri(queries, past + keys, past, bool) | (not is_causal)
    scores = q @ k.repeat(copies, 1).swapaxes(2, 3) / math.sqrt(depth)
    weights = np.nan_to_num(computed(softmax, np.where(allowed, scores + bias, -INF), -1))
    mask = t.data(visible if is_bool else bias.astype("float32"))
    given = [t.data(q), t.data(k[:, :, past:]), t.data(v[:, :, past:]), mask]
    given += [t.data(k[:, :, :past]), t.data(v[:, :, :past])] if past else []
    expect = [(weights @ v.repeat(copies, 1)).astype("float32"), k, v][: 3 if past else 1]
    t.add("Attention", *given, is_causal=is_causal, outputs=len(expect), expect=expect)


@generated(120)
def test_einsum(t):
    extents = {label: t.choice([0, 1, 2, 2, 3, 3, 4, 4]) for label in "abcZ"}
    batch, dtype = t.integers(t.choice([0, 0, 1, 2]), 1, 3), t.choice(["float32", "int64"])
    terms, arrays = [], []
    for _ in range(t.randint(1, 3)):
        labels = t.choices(list(extents), k=t.randint(0, 3))
        shape = [extents[label] for label in labels]
        if batch and t.flip(0.8):
            at = t.randint(0, len(labels))
            labels.insert(at, "...")
            shape[at:at] = [t.choice([n, n, 1]) for n in batch]
        terms.append("".join(labels))
        arrays.append(t.among([-2, 1, 3, 2**33 + 1 if dtype == "int64" else 4], shape, dtype))
    equation = t.choice([",", " , "]).join(terms)
    if t.flip(0.7):
        used = sorted(extents.keys() & set(equation))
        kept = t.sample(used, t.randint(0, len(used)))
        kept.insert(t.randint(0, len(kept)), "..." * ("..." in equation))
        equation += "->" + "".join(kept)
    expect = np.einsum(equation, *arrays)
    t.add("Einsum", *operands(t, *arrays), equation=equation or " ", expect=expect)


@generated(60)
def test_products_of_empty_and_thin_operands(t):
    rows, depth, columns = (t.choice([0, 1, 2, 9]) for _ in range(3))
    dtype, batches = t.choice(["float32", "float32", "int32", "int64"]), broadcast_pair(t)
    first = [depth] if t.flip(0.2) else [*batches[0][-2:], rows, depth]
    second = [depth] if t.flip(0.2) else [*batches[1][-2:], depth, columns]
    a, b = (t.among([-2, 1, 3, 2**33 * (dtype == "int64")], s, dtype) for s in (first, second))
    t.add("MatMul", *operands(t, a, b), expect=a @ b)


def indices_into(t, extent, shape):
    return t.among(range(-extent, extent), shape, t.choice(["int32", "int64"]))


def gather_case(t):
    """The operator, its operands, its attributes and its result."""
    x, operator = distinct(t, full_shape(t)), t.choice(["Gather", "GatherElements", "GatherND"])
    axis = t.randrange(x.ndim)
    if operator == "Gather":
        places = indices_into(t, x.shape[axis], any_shape(t)[:2])
        return operator, [x, places], {"axis": t.axis(axis, x.ndim)}, x.take(places, axis)
    if operator == "GatherElements":
        places, where = elements_of(t, x, axis)
        return operator, [x, places], {"axis": t.axis(axis, x.ndim)}, x[where]
    places, where = tuples_into(t, x, axis)
    return operator, [x, places], {"batch_dims": axis}, x[where]


def elements_of(t, x, axis):
    shape = [t.randint(t.flip(0.9), 5 if n == axis else size) for n, size in enumerate(x.shape)]
    places, where = indices_into(t, x.shape[axis], shape), list(np.indices(shape))
    return places, (*where[:axis], places, *where[axis + 1 :])


def tuples_into(t, x, batch):
    shape = [*x.shape[:batch], *any_shape(t)[:2]]
    own = [indices_into(t, n, shape) for n in x.shape[batch : t.randint(batch + 1, x.ndim)]]
    return np.stack(own, -1).astype("int64"), (*np.indices(shape)[:batch], *own)


COMBINATIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatter_case(t):
    x = distinct(t, full_shape(t), t.choice(["float32", "int32", "int64"]))
    operator, attributes = t.choice(["ScatterElements", "ScatterND"]), {}
    if operator == "ScatterND":
        places, where = tuples_into(t, x, 0)
    else:
        axis = t.randrange(x.ndim)
        (places, where), attributes["axis"] = elements_of(t, x, axis), t.axis(axis, x.ndim)
    y, reduction = x.copy(), t.choice([None, *COMBINATIONS])
    if reduction:
        updates = t.among([-1, 1, 1, 2], np.shape(x[where]), x.dtype)
        COMBINATIONS[reduction].at(y, where, updates)
    else:  # repeated places get equal updates, since their order is undefined
        y[where] = updates = np.asarray(-x[where] - 1)
    return operator, [x, places, updates], attributes | {"reduction": reduction}, y


@generated(160)
def test_gathering_and_scattering(t):
    operator, (x, places, *updates), attributes, y = t.choice([gather_case, scatter_case])(t)
    fixed = [places.ndim - 1] * operator.endswith("ND")
    given = t.data(places, fixed) if t.flip(0.7) else places
    t.add(operator, *operands(t, x), given, *operands(t, *updates), expect=y, **attributes)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_bad_index_is_an_input_error(cpu, device, seed):
    """Even one that would give a valid flat position, or a valid index in 32 bits."""
    t, places = Trials(seed, 22), np.zeros(0)
    while not places.size:
        operator, (x, places, *updates), attributes, y = [gather_case, scatter_case][seed % 2](t)
    places = np.array(places, "int64")
    t.add(operator, t.data(x), Input(places), *updates, expect=y, **attributes)
    [(expected, _)] = t.cases
    pins = {"*": device} if device == "reference" else {}
    model = cpu.load(t.net.model(*expected), pins=pins)
    extent = x.shape[attributes.get("axis", attributes.get("batch_dims", 0))]
    for index in (extent, -extent - 1, 2**32, END, -END - 1):
        bad = places.copy()
        bad.flat[0] = index
        with pytest.raises(fe.InputError, match=f"index {index} is out of range"):
            model.run(t.net.feed | {"x1": bad})
    assert_matches(model.run(t.net.feed), expected)


@generated(120)
def test_slices(t):
    """ONNX Runtime takes a backward slice to the largest integer for one to the beginning."""
    x = distinct(t, any_shape(t, 1))
    axes, y, cuts = t.sample(range(x.ndim), t.randint(1, x.ndim)), x, []
    for axis in axes:
        n, far = x.shape[axis], [END, -END - 1, 2**31 - 1, -(2**31), 2**32 + 1]
        start, end = (t.choice(far) if t.flip(0.3) else t.randint(-n - 2, n + 2) for _ in range(2))
        step = t.choice([1, 1, 1, -1, -1, 2, -2, 3, END, -END - 1])
        y = y.take(range(n)[max(start, -n) : end : step], axis)  # a start is clamped to 0
        cuts.append((start, end, t.axis(axis, x.ndim), step))
    t.add("Slice", t.data(x), *map(t.either, zip(*cuts, strict=True)), expect=y)


@generated(60)
def test_running_sums(t):
    x = distinct(t, any_shape(t, 1), t.choice(["float32", "float64", "int32", "int64"]))
    axis, exclusive, reverse = t.randrange(x.ndim), t.randint(0, 1), t.randint(0, 1)
    flipped = (axis,) * reverse
    y = np.flip(np.flip(x, flipped).cumsum(axis, x.dtype), flipped) - x * exclusive
    given = t.either(t.axis(axis, x.ndim), t.choice(["int32", "int64"]))
    t.add("CumSum", t.data(x), given, exclusive=exclusive, reverse=reverse, expect=y)


@generated(200)
def test_rearranging_empty_tensors_and_scalars(t):
    x = distinct(t, any_shape(t))
    axis, count = t.randint(0, max(x.ndim - 1, 0)), t.randint(1, 2)
    added = t.sample(range(x.ndim + count), count)
    wider, signed = np.expand_dims(x, added), [t.axis(a, x.ndim + count) for a in added]
    repeats, order = t.integers(x.ndim, 0, 2), t.sample(range(x.ndim), x.ndim)
    target = [t.randint(0, 2), *(t.choice([n, 1]) for n in x.shape)]
    expanded = np.broadcast_to(x, np.broadcast_shapes(x.shape, target))
    flags, other = t.among([True, False], target, "bool"), distinct(t, [], x.dtype.name)
    backwards, flat = t.either(x.shape[::-1], "int64"), (math.prod(x.shape[:axis]), -1)
    cases = [
        ("Unsqueeze", [x, t.either(signed)], {}, wider),
        ("Squeeze", [wider, t.either(signed)], {}, x),
        ("Reshape", [x, backwards], {"allowzero": 1}, x.reshape(x.shape[::-1])),
        ("Flatten", [x], {"axis": axis}, x.reshape(flat[0], math.prod(x.shape[axis:]))),
        ("Tile", [x, t.either(repeats, "int64")], {}, np.tile(x, repeats)),
        ("Transpose", [x], {"perm": order or None}, x.transpose(order)),
        ("Expand", [x, t.either(target)], {}, expanded),
        ("Where", [flags, t.data(x), t.either(other)], {}, np.where(flags, x, other)),
        ("Size", [x], {}, np.int64(x.size)),
        ("Shape", [x], {"start": -2}, np.array(x.shape[-2:], "int64")),
    ]
    if x.ndim:
        cut, kept = t.randint(0, x.shape[axis]), t.among([True, False], x.shape[axis], "bool")
        halves, sizes = np.split(x, [cut], axis), t.either([cut, x.shape[axis] - cut])
        cases += [
            ("Split", [x, sizes], {"axis": axis, "outputs": 2}, halves),
            ("Concat", [halves[0], t.data(halves[1])], {"axis": axis}, x),
            ("Compress", [x, t.data(kept)], {"axis": axis}, x.compress(kept, axis)),
            ("NonZero", [x], {}, np.array(x.nonzero())),
        ]
    if x.ndim > 1:
        k = t.choice([0, 1, -1, 2**40, -(2**40)])
        cases.append(("Trilu", [x, t.either(k)], {}, np.triu(x, np.clip(k, -99, 99))))
    operator, (first, *others), attributes, y = t.choice(cases)
    t.add(operator, t.data(first), *others, expect=y, **attributes)


@generated(40)
def test_ranges(t):
    start, step = t.choice([0, -3, 2**40, 2**62 + 1]), t.choice([1, 2, -1, -3, 2**33 + 1])
    limit = start + t.randint(-2, 5) * step + t.randint(-1, 1)
    expect = np.array(range(start, limit, step), "int64")
    t.add("Range", *map(t.either, (start, limit, step)), expect=expect)


@generated(40, opsets=[19])
def test_what_follows_from_no_detections(t):
    count = t.choice([0, 0, 4])
    boxes, scores = abs(t.floats(1, count, 4)), t.floats(1, 2, count)
    regions, pictures = np.sort(abs(t.floats(count, 4))) * 3, t.floats(count, 2, 3, 4)
    limits = t.either([2]), t.either([0.5], "float32"), t.either([t.choice([0, 99])], "float32")
    one, two = np.ones(4, "float32"), np.ones(2, "float32")
    operator, given, attributes, expect = t.choice(
        [
            ("NonMaxSuppression", [boxes, t.data(scores), *limits], {}, peer),
            ("RoiAlign", [t.floats(1, 2, 5, 5), t.data(regions), np.zeros(count, int)], {}, peer),
            ("Unique", [np.rint(scores)], {"outputs": 4}, by_reference),
            ("Resize", [pictures, None, np.array([1, 1, 2, 2], "float32")], {}, peer),
            ("MaxPool", [pictures], {"kernel_shape": [2, 2]}, peer),
            ("GlobalAveragePool", [pictures], {}, peer),
            ("LayerNormalization", [pictures, one], {}, peer),
            ("InstanceNormalization", [pictures, two, two], {}, by_reference),
            ("Gemm", [regions, t.floats(4, 2), two], {}, peer),
            ("Hardmax", [regions], {}, peer),
            ("OneHot", [np.arange(count) - 1, t.either(3), t.floats(2)], {}, peer),
        ]
    )
    t.add(operator, t.data(given[0]), *given[1:], expect=expect, **attributes)


@pytest.mark.parametrize("seed", range(10))
def test_arithmetic_on_shapes_agrees_with_arithmetic_on_data(cpu, seed):
    """The importer follows it on names, where signs and the direction of division are in doubt."""
    t, net = Trials(seed, 22), Net(22)
    x = net.input([("a", 1), ("b", 1)])
    terms = [net.Gather(net.Shape(x), [axis]) for axis in range(2)]
    for _ in range(30):
        a, b, number = t.choice(terms), t.choice(terms), [t.choice([-5, -2, 2, 3])]
        makers = [
            (t.choice(["Add", "Sub", "Min", "Max"]), [a, t.choice([b, number])], {}),
            (t.choice(["Mul", "Div", "Mod"]), [a, number], {}),
            ("Mod", [a, number], {"fmod": 1}),
            (t.choice(["Div", "Mod"]), [a, net.Add(net.Abs(b), [1])], {}),
            (t.choice(["Neg", "Abs"]), [a], {}),
            ("Where", [getattr(net, t.choice(list(COMPARISONS)))(a, number), a, b], {}),
        ]
        operator, given, attributes = t.choice(makers)
        terms.append(getattr(net, operator)(*given, **attributes))
    source = net.model(*terms)
    model = cpu.load(source)
    for shape in [(0, 0), (1, 7), (6, 1), (9, 4)]:
        feed = {x: np.zeros(shape, "float32")}
        assert_matches(model.run(feed), peer(source, feed))
