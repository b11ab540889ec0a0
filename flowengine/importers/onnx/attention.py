"""Converters for Attention and RotaryEmbedding."""

import math

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.protos import dtype_of
from flowengine.layers.attention import (
    appended,
    attend,
    by_heads,
    joined_heads,
    masked_bias,
    window_rules,
)
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.movement import transposed, view
from flowengine.layers.padding import padded
from flowengine.layers.products import matmul
from flowengine.layers.rotary import rotated
from flowengine.layers.terms import apply
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.sizes import Dim, maximum
from flowengine.ops.types import BOOL, FLOAT64, DType, may_equal, require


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
    if softmax_precision and dtype_of(softmax_precision) == FLOAT64:
        q = cast(q, FLOAT64)
    present_k, k = appended(past_k, by_heads(k, kv_num_heads))
    present_v, v = appended(past_v, by_heads(v, kv_num_heads))
    k, v = (cast(wide(x), q.dtype) for x in (k, v))
    (batch, _, queries, _), keys = q.dims, k.dims[2]

    offset, rules = size_value(node.graph, past_k.dims[2] if past_k else 0), []
    if lengths is not None:
        lengths = view(lengths, (batch, 1, 1, 1))
        offset = offset if past_k else lengths - size_value(node.graph, queries)
        rules.append(positions(node.graph, keys) < lengths)
    before, after = (n if n >= 0 else None for n in (left_window_size, right_window_size))
    rules += window_rules(q, keys, offset, before, 0 if is_causal else after)
    bias = _bias(mask, rules, keys, q.dtype)

    y = attend(q, k, v, bias, scale, softcap)
    results = [node.rounded(joined_heads(y) if is_packed else y, dtype), present_k, present_v]
    if node.output_count > 3:
        shown = score_stages(q, k, bias, scale, softcap)[qk_matmul_output_mode]
        results.append(node.rounded(shown, dtype))
    return results


def score_stages(
    q: Value, k: Value, bias: Value | None, scale: float | None, softcap: float
) -> list[Value]:
    """The whole matrix of scores: scaled, then capped, then with the bias, and then as weights."""
    (batch, heads, queries, depth), (_, groups, keys, _) = q.dims, k.dims
    stacked = view(q, (batch, groups, heads // groups * queries, depth))
    scores = view(matmul(stacked, transposed(k, (0, 1, 3, 2))), (batch, heads, queries, keys))
    scores *= 1 / layers.sqrt(size_value(q.graph, depth, q.dtype)) if scale is None else scale
    capped = layers.tanh(scores, softcap, 1 / softcap) if softcap > 0 else scores
    if bias is None:
        return [scores, capped, capped, layers.softmax(capped)]
    biased = capped + bias
    is_blind = layers.equal(layers.reduce_max(bias, -1, keep_dims=True), -math.inf)
    return [scores, capped, biased, apply("where", is_blind, 0, layers.softmax(biased))]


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


def refuse(**features: Value | int | None) -> None:
    """For the inputs and attributes of com.microsoft's attention operators that we lack."""
    for name, feature in features.items():
        if feature:
            raise UnsupportedError(f"{name!r} is not supported")


def _bias(mask: Value | None, rules: list[Value], keys: Dim, dtype: DType) -> Value | None:
    """A mask that is too short hides the keys past its end."""
    if mask is None:
        return masked_bias(None, rules, dtype)
    require(0 < mask.rank <= 4, f"the mask must have from 1 to 4 axes, got {mask.type}")
    mask = mask if mask.dtype == BOOL else cast(wide(mask), dtype)
    if mask.dims[-1] != keys:
        padding = (*[(0, 0)] * (mask.rank - 1), (0, maximum(keys - mask.dims[-1], 0)))
        mask = padded(mask, padding, False if mask.dtype == BOOL else -math.inf)
    if mask.dtype == BOOL:
        return masked_bias(None, [*rules, mask], dtype)
    return masked_bias(mask, rules, dtype)
