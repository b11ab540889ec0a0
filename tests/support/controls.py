"""Models whose time and memory are mostly inside an If or a Loop."""

import numpy as np

from tests.support.nets import parsed

WIDTH = 64
ROWS = np.ones((8, WIDTH), "float32")
_WEIGHTS = {"w": np.eye(WIDTH, dtype="float32"), "zero": np.float32(0)}


def branching():
    """Its branches' results differ in shape, so the host runs it. Only a flag precedes it."""
    body = """
        [total] t = ReduceSum<keepdims = 0>(x)
        [test] c = Greater(t, zero)
        [choice] r = If(c) <
            then_branch = yes () => (float[] o) {
                [heavy] a = MatMul(x, w)
                [odd] b = Softmax(a)
                [light] d = MatMul(b, w)
                [join] o = Concat<axis = 0>(d, a)
            },
            else_branch = no () => (float[] p) { [other] p = Neg(x) }>
        [last] y = Abs(r)
    """
    return parsed(f"(float[8, {WIDTH}] x) => (float[] y)", body, **_WEIGHTS)


def looping(rounds=40):
    """A device that can run loops inlines it."""
    body = f"""
        [first] f = MatMul(x, w)
        [loop] y = Loop(n, , f) <
            body = round (int64 i, bool go, float[8, {WIDTH}] s) => (bool on, float[] u) {{
                on = Identity(go)
                [heavy] a = MatMul(s, w)
                [odd] b = Softmax(a)
                [light] u = MatMul(b, w)
            }}>
    """
    return parsed(f"(float[8, {WIDTH}] x) => (float[] y)", body, n=np.int64(rounds), **_WEIGHTS)
