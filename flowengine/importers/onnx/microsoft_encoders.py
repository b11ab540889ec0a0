"""Converters for the com.microsoft operators of a transformer: embedding and attention.

A cache of past keys and values must be full: one with spare room is refused.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowengine import layers
from flowengine.importers.onnx.attention import refuse, score_stages
from flowengine.importers.onnx.microsoft_dynamic import matmul_integer_to_float
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.normalisation import layer_normalization
from flowengine.importers.onnx.products import matmul
from flowengine.importers.onnx.quantization import dequantize_linear
from flowengine.layers.attention import (
    appended,
    attend,
    by_heads,
    joined_heads,
    masked_bias,
    window_rules,
)
from flowengine.layers.conditions import is_equal
from flowengine.layers.conversion import cast
from flowengine.layers.creation import full, positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.movement import cut, pick, pieces, view
from flowengine.layers.terms import apply
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.sizes import Dim
from flowengine.ops.types import INT32, INT64, may_equal, require

_MASKED = -10000.0  # what a mask adds to a score, unless `mask_filter_value` says otherwise
_LOWEST = float(np.finfo(np.float32).min)  # the score that is shown for a later token


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    node: Node,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    place_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value | None]:
    """Gives the normalised sum of the embeddings, each row's number of tokens, and the sum."""
    require(ids.rank == 2, f"the ids must have rank 2, got {ids.type}")
    require((segment_ids is None) == (segments is None), "segment ids and embeddings go together")
    require(mask_index_type in (0, 1), f"unknown mask_index_type {mask_index_type}")
    parts = [
        layers.gather(words, ids),
        layers.gather(places, place_ids) if place_ids else cut(places, {0: (0, 1, ids.dims[1])}),
        *([layers.gather(segments, segment_ids)] if segments and segment_ids else []),
    ]
    total = functools.reduce(operator.add, map(node.unrounded, parts))
    y = layer_normalization(node, total, scale, shift, epsilon=epsilon)[0]
    if mask is None:
        lengths = full(node.graph, ids.dims[:1], 0, INT32)
    else:
        lengths = layers.reduce_sum(cast(layers.equal(mask, 1), INT32), [1])
    return [node.rounded(y, words.dtype), lengths, node.rounded(total, words.dtype)]


@converts("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    node: Node,
    ids: Value,
    segment_ids: Value | None,
    *operands: Value | None,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    """The operands are five tables of codes, the mask, and the tables' scales and zero points."""
    require(len(operands) == 16, "it takes 18 inputs")

    def table(codes: Value | None, scale: Value | None, zero: Value | None) -> Value | None:
        require((codes is None) == (scale is None), "each table needs a scale")
        return codes and scale and dequantize_linear(node, codes, scale, zero)

    words, places, segments, scale, shift = map(table, operands[:5], operands[6:11], operands[11:])
    if not (words and places and scale and shift):
        raise ModelError("only the table of segments may be left out")
    tables = words, places, segments, scale, shift
    return embed_layer_normalization(node, ids, segment_ids, *tables, operands[5], epsilon=epsilon)


@converts("com.microsoft.Attention")
@in_float32
def self_attention(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    """The weights give the queries, keys and values side by side."""
    refuse(past_sequence_length=past_sequence_length)
    packed = matmul(node, x, weights)
    packed = packed + bias if bias else packed
    return _attend_packed(node, packed, mask, attention_bias, past, **attributes)


@converts("com.microsoft.QAttention")
def quantized_self_attention(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    packed = matmul_integer_to_float(node, x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    past = past and node.unrounded(past)
    results = _attend_packed(node, node.unrounded(packed), mask, None, past, **attributes)
    return [node.rounded(y, packed.dtype) for y in results]


@converts("com.microsoft.MultiHeadAttention")
@in_float32
def multi_head_attention(
    node: Node,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Value]:
    """Keys and values of rank 4 are split into heads, and have their bias, already."""
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None:
        raise UnsupportedError("packed queries, keys and values are not supported")
    fits = query.rank == 3 and key.rank == value.rank in (3, 4)
    require(fits, "the query must have rank 3, and the key and value both rank 3 or rank 4")
    if bias is not None:
        width = query.dims[2]
        biases = pieces(bias, 0, [width, width, bias.dims[0] - 2 * width])
        query = query + biases[0]
        key, value = (key + biases[1], value + biases[2]) if key.rank == 3 else (key, value)
    require(key.rank == 3 or not past_key, "keys that have their heads cannot follow a cache")
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    q, k, v = (by_heads(x, num_heads) for x in (query, key, value))
    (present_key, k), (present_value, v) = appended(past_key, k), appended(past_value, v)
    past = past_key.dims[2] if past_key else 0
    y, *scores = _attend(node, q, k, v, past, mask, attention_bias, **attributes)
    return [y, present_key, present_value, *scores]


def _attend_packed(
    node: Node,
    packed: Value,
    mask: Value | None,
    attention_bias: Value | None,
    past: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Value]:
    """The cache is the keys and the values, stacked. `rotary_embedding_dim` needs `do_rotary`."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    require(packed.rank == 3, "the input must have rank 3")
    require(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must have 3 entries")
    parts = pieces(packed, 2, qkv_hidden_sizes or [packed.dims[2] // 3] * 3)
    q, k, v = (by_heads(x, num_heads) for x in parts)
    present = [layers.stack([k, v])] if past or node.output_count > 1 else []
    if past:
        present = [layers.concat([past, *present], 3)]
        whole = {axis: (0, 1, k.dims[axis - 1]) for axis in (2, 4)}
        k, v = (pick(cut(present[0], whole), 0, number) for number in (0, 1))
    earlier = past.dims[3] if past else 0
    return [_attend(node, q, k, v, earlier, mask, attention_bias, **attributes)[0], *present]


def _attend(
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    past: Dim,
    mask: Value | None,
    bias: Value | None,
    *,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    """The first `past` keys come from the cache. A node of four outputs also gets the scores."""
    (batch, _, queries, _), keys, rules = q.dims, k.dims[2], []
    if unidirectional:
        if not may_equal(past + queries, keys):
            raise UnsupportedError("unidirectional attention needs as many queries as keys")
        k, keys = view(k, (*k.dims[:2], past + queries, k.dims[3]), "check"), past + queries
        rules = window_rules(q, keys, size_value(node.graph, past), None, 0)
    if mask is not None:
        masked = node.constant(mask_filter_value, q.dtype)
        penalties = apply("where", _is_visible(mask, batch, keys), 0, masked)
        bias = penalties + bias if bias else penalties
    bias = masked_bias(bias, rules, q.dtype)
    y = joined_heads(attend(q, k, v, bias, scale or None))
    if node.output_count < 4:
        return [y]
    scores = score_stages(q, k, bias, scale or None, 0)[2]
    return [y, apply("where", rules[0], scores, _LOWEST) if rules else scores]


def _is_visible(mask: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys each query sees, shaped to broadcast to (batch, heads, queries, keys).

    A mask of rank 2 or 3 has a flag for each key. A vector has each row's end, and then perhaps
    each row's start.
    """
    require(mask.dtype.kind == "i", f"the mask must be integers, got {mask.dtype}")
    if mask.rank in (2, 3):
        return view(mask, (mask.dims[0], *[1] * (4 - mask.rank), *mask.dims[1:])) > 0
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    assumptions, is_double = mask.graph.assumptions, is_equal(mask.dims[0], 2 * batch)
    has_starts = mask.dims[0] != batch and assumptions.covers(is_double)
    has_starts = has_starts and bool(assumptions.likely(is_double))
    bounds = layers.unstack(view(cast(mask, INT64), (2 if has_starts else 1, batch, 1, 1, 1)))
    columns = positions(mask.graph, keys)
    return (columns < bounds[0]) & (columns >= bounds[1]) if has_starts else columns < bounds[0]
