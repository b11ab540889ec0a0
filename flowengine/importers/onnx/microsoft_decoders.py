"""Converters for com.microsoft's decoder operators: grouped attention and rotary positions."""

from flowengine import layers
from flowengine.importers.onnx import attention
from flowengine.importers.onnx.microsoft_caches import CacheLayout, cache_layout
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.layers.attention import (
    attend,
    by_heads,
    joined_heads,
    masked_bias,
    window_rules,
)
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import full, positions
from flowengine.layers.graph import Value
from flowengine.layers.indexing import checked
from flowengine.layers.movement import cut, pieces, view
from flowengine.layers.normalisation import standardised
from flowengine.layers.rotary import rotated
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.sizes import Dim
from flowengine.ops.types import INT32, INT64, require


@converts("com.microsoft.RotaryEmbedding")
@in_float32
def rotary_embedding(
    node: Node,
    x: Value,
    position_ids: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """A lone position is that of the first token. The tables' width can tell the heads."""
    if is_packed_batching or scale != 1:
        raise UnsupportedError("'is_packed_batching' and 'scale' are not supported")
    require(x.rank in (3, 4) and cosines.rank == 2, "needs rank 3 or 4, and tables of rank 2")
    if x.rank == 3 and not num_heads:
        require(not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
        heads = x.dims[2] // (2 * cosines.dims[1])
        num_heads = x.graph.assumptions.exact(heads, "the number of heads must be fixed")
    if position_ids.rank < 2:
        position_ids = view(position_ids, (1, 1)) + positions(node.graph, x.dims[-2])
    position_ids = checked(position_ids, cosines.dims[0], wraps=False)
    if rotary_embedding_dim:
        head = x.dims[3] if x.rank == 4 else x.dims[2] // num_heads
        cosines, sines = (
            _narrowed(t, head // 2, rotary_embedding_dim // 2) for t in (cosines, sines)
        )
    return attention.rotary_embedding(
        node,
        x,
        cosines,
        sines,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _narrowed(table: Value, widest: Dim, width: int) -> Value:
    """A table may be as wide as half a head. ONNX Runtime still reads its rows `width` apart."""
    rows, given = table.dims
    if not (isinstance(given, int) and given > width and given == widest):
        return table
    return view(cut(view(table, (rows * given,)), {0: (0, 1, rows * width)}), (rows, width))


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    node: Node,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Value]:
    """Without a key and a value, the query has all three side by side."""
    attention.refuse(qk_output=qk_output)
    attention.refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    attention.refuse(k_scale=k_scale, v_scale=v_scale, kv_cache_bit_width=kv_cache_bit_width)
    attention.refuse(query_seqlens=query_seqlens, sliding_window_cache=sliding_window_cache)
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    fits = local_window_size == -1 or (local_window_size > 0 and bool(causal))
    require(fits, "local_window_size must be -1, or be positive in causal attention")
    q, k, v = _heads(node, query, key, value, num_heads, kv_num_heads)
    (batch, _, queries, _), past = q.dims, past_key.dims[2] if past_key else 0
    bias = attention_bias and wide(attention_bias)
    cache = cache_layout(node, batch, past, queries, seqlens_k, total_sequence_length, bias)

    q = _normalised(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normalised(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        require(bool(cosines and sines), "do_rotary needs cos_cache and sin_cache")
        places = _places(cache, position_ids, queries)
        angles = [_angles(table, places) for table in (cosines, sines) if table]
        q, k = (rotated(x, angles[0], angles[1], bool(rotary_interleaved)) for x in (q, k))
    present_key, k = cache.with_new(past_key, cast(k, query.dtype))
    present_value, v = cache.with_new(past_value, cast(v, query.dtype))

    before = local_window_size - 1 if local_window_size > 0 else None
    rules = window_rules(q, k.dims[2], cache.starts, before, 0 if causal else None)
    rules.append(positions(node.graph, k.dims[2], dtype=INT32) < cache.lengths)
    bias = masked_bias(bias and cache.bias(bias), rules, q.dtype)
    if head_sink is None and smooth_softmax > 0:
        head_sink = full(node.graph, (num_heads,), 0, q.dtype)
    y = attend(q, wide(k), wide(v), bias, scale or None, softcap, head_sink and wide(head_sink))
    return [node.rounded(joined_heads(y), query.dtype), present_key, present_value]


def _heads(
    node: Node, query: Value, key: Value | None, value: Value | None, heads: int, groups: int
) -> list[Value]:
    require(groups > 0 and heads % groups == 0, f"{heads} heads do not form {groups} groups")
    require((key is None) == (value is None), "key and value go together")
    given = [node.unrounded(x) for x in (query, key, value) if x]
    require(all(x.rank == 3 for x in given), "the query, key and value must have rank 3")
    if key is None:
        return pieces(by_heads(given[0], heads + 2 * groups), 1, [heads, groups, groups])
    return list(map(by_heads, given, (heads, groups, groups)))


def _normalised(x: Value, weights: Value | None, epsilon: float) -> Value:
    return standardised(x, [3], epsilon, centres=False) * wide(weights) if weights else x


def _places(cache: CacheLayout, given: Value | None, queries: Dim) -> Value:
    """The new tokens' positions. Those of a first prompt count on from the first one given."""
    steps = view(positions(cache.node.graph, queries), (1, queries))
    if given is None:
        return steps + cast(view(cache.starts, cache.starts.dims[:2]), INT64)
    require(given.rank == 2, f"position_ids must have rank 2, got {given.type}")
    given = cast(given, INT64)
    return layers.select(cache.is_first, steps + cut(given, {0: (0, 1, 1), 1: (0, 1, 1)}), given)


def _angles(table: Value, places: Value) -> Value:
    """The table's row for each token, shaped to broadcast over the heads."""
    require(table.rank == 2, f"cos_cache and sin_cache must have rank 2, got {table.type}")
    rows = layers.gather(table, checked(places, table.dims[0], wraps=False))
    return layers.expand_dims(wide(rows), 1)
