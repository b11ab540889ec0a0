"""Portable optimisations. A pass changes a graph, in place, into an equivalent one."""

from flowengine.ops.graph import Graph
from flowengine.passes.absorb import fold_into_convolutions
from flowengine.passes.attention import absorb_masks, recognise_attention
from flowengine.passes.fusion import fuse_elementwise, fuse_epilogues, fuse_prologues
from flowengine.passes.hoist import hoist_elementwise
from flowengine.passes.layout import absorb_transposes, sink_transposes, transposes_to_views
from flowengine.passes.leftover_transposes import cancel_transposes, merge_transposes
from flowengine.passes.patterns import recognise_patterns
from flowengine.passes.pools import separate_pools
from flowengine.passes.projections import merge_projections
from flowengine.passes.rewrite import drop_dead_nodes, renumbered
from flowengine.passes.rotary import recognise_rotary
from flowengine.passes.simplify import (
    fold_casts,
    fold_constants,
    merge_duplicates,
    remove_identities,
)
from flowengine.passes.strided import absorb_moves
from flowengine.passes.winograd import mark_winograd

PASSES = (
    fold_constants,
    remove_identities,
    merge_duplicates,
    recognise_patterns,
    recognise_rotary,
    recognise_attention,
    absorb_masks,
    absorb_moves,
    merge_projections,
    absorb_moves,
    sink_transposes,
    cancel_transposes,
    merge_transposes,
    separate_pools,
    transposes_to_views,
    remove_identities,
    merge_duplicates,
    fold_into_convolutions,
    fuse_elementwise,
    hoist_elementwise,
    fuse_epilogues,
    fuse_prologues,
    absorb_transposes,
    mark_winograd,
)


def run_passes(graph: Graph, optimize: bool) -> Graph:
    """Returns the optimised graph. The given one is dismantled, and cannot be used afterwards."""
    drop_dead_nodes(graph)
    for run in PASSES if optimize else (fold_casts,):
        run(graph)
    return renumbered(graph)
