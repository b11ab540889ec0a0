"""Converters for Attention, which is two products with a Softmax between, and RotaryEmbedding."""

import functools
import math

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.protos import dtype_of
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.movement import transposed, view
from flowengine.layers.padding import padded
from flowengine.layers.products import matmul
from flowengine.layers.rotary import rotated
from flowengine.layers.terms import apply
from flowengine.ops.sizes import Dim, maximum
from flowengine.ops.types import BOOL, FLOAT64, may_equal, require


@converts("Attention")
def attention(
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Value]:
    """The Softmax is in float32 at least, even if `softmax_precision` would allow less."""
    require(q.rank == k.rank == v.rank in (3, 4), "Q, K and V must all have rank 3, or rank 4")
    require((past_k is None) == (past_v is None), "past_key and past_value go together")
    require(0 <= qk_matmul_output_mode <= 3, "qk_matmul_output_mode must be from 0 to 3")
    dtype, is_packed = q.dtype, q.rank == 3
    q = by_heads(node.unrounded(q), q_num_heads)
    k, v = (by_heads(x, kv_num_heads) for x in (k, v))
    if past_k and past_v:
        k, v = layers.concat([past_k, k], 2), layers.concat([past_v, v], 2)
    (batch, heads, queries, depth), keys = q.dims, k.dims[2]

    scores = _grouped_product(q, transposed(wide(k), (0, 1, 3, 2)))
    stages = [
        scores
        * (1 / layers.sqrt(size_value(node.graph, depth, q.dtype)) if scale is None else scale)
    ]
    stages.append(layers.tanh(stages[0], softcap, 1 / softcap) if softcap > 0 else stages[0])

    offset = size_value(node.graph, past_k.dims[2] if past_k else 0)
    rules, columns = [], positions(node.graph, keys)
    if lengths is not None:
        lengths = view(lengths, (batch, 1, 1, 1))
        offset = offset if past_k else lengths - size_value(node.graph, queries)
        rules.append(columns < lengths)
    ahead = columns - (positions(node.graph, queries, 1) + offset)
    if is_causal or right_window_size >= 0:
        rules.append(ahead <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        rules.append(ahead >= -left_window_size)
    bias = _bias(node, mask, rules, keys, q)
    stages.append(stages[1] if bias is None else stages[1] + bias)

    is_double = bool(softmax_precision) and dtype_of(softmax_precision) == FLOAT64
    weights = layers.softmax(cast(stages[2], FLOAT64) if is_double else stages[2])
    weights = cast(weights, q.dtype)
    y = _grouped_product(weights, cast(wide(v), q.dtype))
    if bias is not None:  # a query that may see no key gives zeros
        is_blind = layers.equal(layers.reduce_max(bias, -1, keep_dims=True), -math.inf)
        weights, y = (apply("where", is_blind, 0, x) for x in (weights, y))
    if is_packed:
        y = view(transposed(y, (0, 2, 1, 3)), (batch, queries, heads * v.dims[3]))
    shown = [*stages, weights][qk_matmul_output_mode]
    return [node.rounded(y, dtype), k, v, node.rounded(shown, dtype)]


@converts("RotaryEmbedding")
@in_float32
def rotary_embedding(
    node: Node,
    x: Value,
    cosines: Value,
    sines: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    require(x.rank == 4 or (x.rank == 3 and num_heads > 0), "needs rank 4, or 3 and num_heads")
    heads = x if x.rank == 4 else view(x, (*x.dims[:2], num_heads, x.dims[2] // num_heads))
    count = (rotary_embedding_dim or heads.dims[3]) // 2

    def for_each_head(table: Value) -> Value:
        table = layers.gather(table, position_ids) if position_ids else table
        fits = table.rank == 3 and may_equal(table.dims[2], count)
        require(fits, f"each position needs {count} angles, got {table.type}")
        return layers.expand_dims(view(table, (*table.dims[:2], count)), 1 if x.rank == 4 else 2)

    return view(
        rotated(heads, for_each_head(cosines), for_each_head(sines), bool(interleaved)), x.dims
    )


def by_heads(x: Value, heads: int) -> Value:
    """As (batch, heads, length, depth)."""
    if x.rank == 4:
        require(may_equal(x.dims[1], heads or x.dims[1]), f"{x.type} does not have {heads} heads")
        return x
    require(heads > 0, "inputs of rank 3 need q_num_heads and kv_num_heads")
    return transposed(view(x, (*x.dims[:2], heads, x.dims[2] // heads)), (0, 2, 1, 3))


def _grouped_product(a: Value, b: Value) -> Value:
    """Neighbouring heads of `a` share one of `b`, so they are just more rows."""
    batch, heads, rows, depth = a.dims
    stacked = view(a, (batch, b.dims[1], heads // b.dims[1] * rows, depth))
    return view(matmul(stacked, b), (batch, heads, rows, b.dims[3]))


def _bias(
    node: Node, mask: Value | None, rules: list[Value], keys: Dim, like: Value
) -> Value | None:
    """What is added to the scores: the mask, and minus infinity wherever a rule is broken."""
    bias = None
    if mask is not None:
        require(0 < mask.rank <= 4, f"the mask must have from 1 to 4 axes, got {mask.type}")
        mask = mask if mask.dtype == BOOL else cast(wide(mask), like.dtype)
        if mask.dims[-1] != keys:
            padding = (*[(0, 0)] * (mask.rank - 1), (0, maximum(keys - mask.dims[-1], 0)))
            mask = padded(mask, padding, False if mask.dtype == BOOL else -math.inf)
        bias, rules = (None, [*rules, mask]) if mask.dtype == BOOL else (mask, rules)
    if not rules:
        return bias
    allowed = functools.reduce(layers.logical_and, rules)
    return apply("where", allowed, bias or node.constant(0, like.dtype), -math.inf)
