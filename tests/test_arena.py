"""Checks layouts against the ancestor rule, with reachability worked out by networkx."""

import itertools
import random

import networkx as nx
import pytest

from flowengine.ops.graph import Value
from flowengine.ops.types import FLOAT32, TensorType
from flowengine.schedulers.arena import Arena, Slot, Use


def tensor(elements):
    return Value("t", TensorType(FLOAT32, (elements,)))


@pytest.mark.parametrize("seed", range(100))
def test_tensors_share_bytes_only_if_one_is_over_before_the_other_begins(seed):
    choose = random.Random(seed)
    steps = nx.DiGraph()
    steps.add_nodes_from(range(8))
    steps.add_edges_from(e for e in itertools.combinations(range(8), 2) if choose.random() < 0.4)
    moments = [Use(step, position) for step in range(8) for position in range(3)]

    def precedes(a, b):
        return (
            a.position < b.position if a.step == b.step else a.step in nx.ancestors(steps, b.step)
        )

    slots = []
    for writer in moments:
        later = [moment for moment in moments if precedes(writer, moment)]
        readers = choose.sample(later, min(len(later), choose.randint(0, 2)))
        slots.append(Slot(tensor(16 * choose.randint(1, 5)), sorted([writer, *readers])))
    masks = [sum(1 << earlier for earlier in nx.ancestors(steps, step)) for step in steps]
    layout = Arena(0, slots, masks).lay_out({})

    for a, b in itertools.combinations(slots, 2):
        start_a, start_b = layout.offsets[a.value], layout.offsets[b.value]
        if start_a < start_b + b.value.type.nbytes and start_b < start_a + a.value.type.nbytes:
            assert all(precedes(use, b.uses[0]) for use in a.uses)
    assert layout.lower_bound <= layout.nbytes < layout.unshared


def test_a_chain_needs_two_buffers():
    slots = [Slot(tensor(16), [Use(0, n), Use(0, n + 1)]) for n in range(50)]
    layout = Arena(0, slots, [0]).lay_out({})
    assert (layout.nbytes, layout.lower_bound, layout.unshared) == (128, 128, 3200)
