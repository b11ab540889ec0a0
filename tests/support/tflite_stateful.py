"""Small TFLite models whose answers depend on their earlier runs."""

from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.support.tflite_cases import CASES, Maker, given, lstm_operands, maker_for, rnn_operands
from tests.support.tflite_files import (
    Operand,
    Subgraph,
    assemble,
    constant,
    describe,
    handle,
    options,
    result,
)

RECURRENT = [case for case in CASES if case[0].endswith(("LSTM", "RNN", "SVDF"))]


def floats(*shape):
    return Operand(np.zeros(shape, "float32"))


def with_byte_weights(kind, make):
    """A hybrid model, and the float model whose weights are the same numbers."""
    operands, *rest = make(maker_for("float32"))
    hybrid, twin = list(operands), list(operands)
    peepholes = (9, 10, 11) if "LSTM" in kind else ()
    for n, x in enumerate(operands):
        if x and x.role == "constant" and (x.data.ndim == 2 or n in peepholes):
            scale = np.abs(x.data).max() / 127
            hybrid[n] = constant(np.rint(x.data / scale).astype("int8"), scale=scale)
            twin[n] = constant(hybrid[n].data * scale)
    return describe(kind, hybrid, *rest)[0], describe(kind, twin, *rest)[0]


def integer_lstm(
    kind,
    shape,
    *,
    cifg=False,
    peepholes=False,
    layer_norm=False,
    projection=False,
    cell_clip=0,
    projection_clip=0,
    weight_scale=0.004,
    cell_scale=2**-11,
):
    """int8 with an int16 cell state."""
    m, cells, size = Maker("int8"), 8, 8
    y = m.y(1 / 128, 3)

    def each(dims, dtype, low, high, scale, count=4, wanted=True):
        arrays = (m.random.integers(low, high, dims).astype(dtype) for _ in range(count))
        made = [constant(x, scale=scale) if wanted else None for x in arrays]
        return [None, *made[1:]] if cifg and count > 1 else made

    operands = [
        m.x(*shape),
        *each((cells, shape[-1]), "int8", -127, 128, weight_scale),
        *each((cells, size), "int8", -127, 128, weight_scale),
        *each(cells, "int16", -9000, 9000, 2**-15, 3, peepholes),
        *(
            each(cells, "int32", -(2**23), 2**23, 2**-24)
            if layer_norm
            else each(cells, "int32", -9000, 9000, 0.02 * weight_scale)
        ),
        *each((size, cells), "int8", -127, 128, 0.004, 1, projection),
        *each(size, "int32", -900, 900, 0.004 / 120, 1, projection),
        replace(y, data=np.zeros((shape[0], size), "int8"), role="variable"),
        Operand(np.zeros((shape[0], cells), "int16"), cell_scale, role="variable"),
        *each(cells, "int16", 8000, 20000, 2**-14, wanted=layer_norm),
    ]
    main = Subgraph()
    table = options(
        "LSTM" if kind == "LSTM" else "UnidirectionalSequenceLSTM",
        fusedActivationFunction=4,
        cellClip=cell_clip,
        projClip=projection_clip,
    )
    main.giving(*main.add(kind, operands, [y], table))
    inner = [result("int16", 2**-12)] * 4 + [result("int8", 1 / 120, 2) if projection else y]
    intermediates = [main.tensor(operand) for operand in inner]
    model, _ = assemble(main)
    model.subgraphs[0].operators[0].intermediates = intermediates
    return model


def shared_state():
    """Two LSTMs on the same variable tensors: the second starts where the first has stopped."""
    m, main = Maker("float32"), Subgraph()
    table = options("LSTM", fusedActivationFunction=4)
    main.add("LSTM", lstm_operands(m, (2, 5), 2), [m.y()], table)
    same = [None if number == -1 else number for number in main.operators[0][1]]
    return assemble(main.giving(main.one("LSTM", *same, table=table)))[0]


def initialiser(**values):
    graph = Subgraph()
    for name, value in values.items():
        graph.assign(
            graph.handle(name), value if isinstance(value, Operand) else constant(np.float32(value))
        )
    return graph


def initialised(*inputs):
    """A main subgraph whose initialiser is subgraph 1."""
    main = Subgraph(*inputs)
    main.add("CALL_ONCE", [], [], options("CallOnce", initSubgraphIndex=1))
    return main


def accumulate(graph, variable, x, kind="ADD"):
    """Adds operators that combine the variable with `x`. Returns its new value."""
    total = graph.one(kind, graph.one("READ_VARIABLE", variable), x)
    graph.assign(variable, total)
    return total


def running_sum():
    """It also reads the variable again after assigning it, and reads one that never changes."""
    main = initialised(floats(3))
    total = main.handle("total")
    before = main.one("READ_VARIABLE", total)
    accumulate(main, total, main.one("MUL", 0, main.one("READ_VARIABLE", main.handle("gain"))))
    main.giving(before, main.one("READ_VARIABLE", main.handle("total")))
    return assemble(main, initialiser(total=[1, 2, 3], gain=[2, 0.5, -1]))[0]


def swap():
    """Each next value is another variable or an input, as it is."""
    main = initialised(floats(2))
    a, b, c = map(main.handle, "abc")
    old = [main.one("READ_VARIABLE", each) for each in (a, b, c)]
    main.assign(a, old[1]).assign(b, old[0]).assign(c, 0).giving(old[0], old[2])
    return assemble(main, initialiser(a=[1, 2], b=[3, 4], c=[5, 6]))[0]


def computed_start():
    start, main = Subgraph(), initialised(floats(2, 3))
    filled = start.one("FILL", constant([2, 3]), constant(np.float32(1.5)))
    accumulate(
        start.assign(v := start.handle("v"), filled), v, constant(np.float32([1, 2, 3])), "MUL"
    )
    return assemble(main.giving(accumulate(main, main.handle("v"), 0)), start)[0]


def growing():
    main = initialised(floats(1, 2))
    history = main.handle("history")
    joined = main.one(
        "CONCATENATION",
        main.one("READ_VARIABLE", history),
        0,
        table=options("Concatenation", axis=0),
    )
    return assemble(main.assign(history, joined).giving(joined), initialiser(history=[[1, 2]]))[0]


def in_branches():
    """One side assigns through a handle that it is given. The other makes its own, and reads."""
    main = initialised(floats(1))
    then, otherwise = Subgraph(handle(), floats(1)), Subgraph(handle(), floats(1))
    then.giving(accumulate(then, 0, 1))
    otherwise.giving(otherwise.one("NEG", otherwise.one("READ_VARIABLE", otherwise.handle("v"))))
    flag = main.one("GREATER", 0, constant(np.float32([0])), dtype="bool")
    table = options("If", thenSubgraphIndex=2, elseSubgraphIndex=3)
    y = main.one("IF", flag, v := main.handle("v"), 0, table=table)
    main.giving(y, main.one("READ_VARIABLE", v))
    return assemble(main, initialiser(v=[1]), then, otherwise)[0]


def counted_loop(main, operands, condition, body, *results):
    """Three rounds. The first operand of the condition and of the body is their count."""
    condition.giving(condition.one("LESS", 0, constant(3), dtype="bool"))
    body.outputs.insert(0, body.one("ADD", 0, constant(1), dtype="int32"))
    table = options("While", condSubgraphIndex=2, bodySubgraphIndex=3)
    return main.add("WHILE", [constant(0), *operands], [result("int32"), *results], table)[1:]


def in_a_loop():
    """The body assigns through a handle that the loop passes on. The condition assigns too."""
    main = initialised(floats(2))
    condition, body = (Subgraph(given(0), handle(), floats(2)) for _ in range(2))
    accumulate(condition, condition.handle("checks"), constant(np.float32([1])))
    accumulate(body.giving(1, 2), 1, 2)
    v, _ = counted_loop(main, [main.handle("v"), 0], condition, body, handle(), floats(2))
    main.giving(main.one("READ_VARIABLE", v), main.one("READ_VARIABLE", main.handle("checks")))
    return assemble(main, initialiser(v=[1, 2], checks=[0]), condition, body)[0]


def _rnn_step(graph, x):
    table = options("RNN", fusedActivationFunction=4)
    operands = [replace(w, data=w.data / 3) for w in rnn_operands(Maker("float32"), 6)]
    return graph.add("RNN", [x, *operands], [floats(3, 6)], table)[0]


def rnn_in_a_loop():
    main = initialised(floats(3, 6))
    condition, body = (Subgraph(given(0), floats(3, 6)) for _ in range(2))
    body.giving(_rnn_step(body, 1))
    main.giving(*counted_loop(main, [0], condition, body, floats(3, 6)))
    return assemble(main, Subgraph(), condition, body)[0]


def rnn_in_a_branch():
    main, then, otherwise = (
        Subgraph(floats(3, 6), floats(1)),
        Subgraph(floats(3, 6)),
        Subgraph(floats(3, 6)),
    )
    flag = main.one("GREATER", 1, constant(np.float32([-0.5])), dtype="bool")
    table = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    main.giving(main.one("IF", flag, 0, table=table))
    return assemble(
        main, then.giving(_rnn_step(then, 0)), otherwise.giving(otherwise.one("NEG", 0))
    )[0]


def rnn_in_a_composite():
    main, body = Subgraph(floats(3, 6)), Subgraph(floats(3, 6))
    table = schema.StableHLOCompositeOptionsT(
        name="step", decompositionSubgraphIndex=1, compositeAttributes=[0]
    )
    main.giving(main.one("STABLEHLO_COMPOSITE", 0, table=table))
    return assemble(main, body.giving(_rnn_step(body, 0)))[0]


COMPOUND = [shared_state, running_sum, swap, computed_start, growing, in_branches, in_a_loop]
INNER_RNNS = [rnn_in_a_loop, rnn_in_a_branch, rnn_in_a_composite]
