"""What the process that compiled a model gives back once it has written the entry."""

import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.cache.conftest import dense
from tests.support.nets import Net, assert_matches, peer

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]


def kilobytes(name):
    """Resident in each mapping of a file."""
    report = Path("/proc/self/smaps").read_text()
    return [int(n) for n in re.findall(rf"{re.escape(name)}\n(?:.*\n)*?Rss: +(\d+)", report)]


def is_writing():
    return any(thread.name == "flowengine-cache" for thread in threading.enumerate())


def embeddings():
    """Two tables of 5 MB, neither of which is a whole number of pages."""
    net = Net()
    ids, tables = net.input([("n", 2)], "int64", values=[3, 7]), net.weights(2, 20_001, 63)
    rows = [net.Gather(table, ids) for table in tables]
    return net.model(*rows, net.MatMul(rows[0], net.weights(63, 5))), ids


def test_weights_move_into_the_entry_while_runs_read_them(starts):
    source, ids = embeddings()
    few, every = {ids: np.int64([3, 7])}, {ids: np.arange(20_001)}
    expected = peer(source, few)
    with starts.engine() as engine:
        model = engine.load(source.SerializeToString())
        while is_writing():
            assert_matches(model.run(few), expected)
        [entry] = starts.entries
        assert kilobytes(entry.name), "the entry is mapped"
        assert sum(kilobytes(entry.name)) < 5000
        entry.unlink()
        assert_matches(model.run(every), peer(source, every))
        assert sum(kilobytes(f"{entry.name} (deleted)")) > 9000
        model.close()
        assert not kilobytes(f"{entry.name} (deleted)")


def test_an_entry_whose_weights_start_on_a_page_is_a_hit(starts):
    source, ids = embeddings()
    feed = {ids: np.int64([0, -1])}
    for is_hit in False, True:
        outputs, hits = starts.run(source.SerializeToString(), feed)
        assert hits == is_hit
        assert_matches(outputs, peer(source, feed))


def test_llvm_is_given_back_and_can_compile_again(starts):
    for width in 16, 24:
        source, feed = dense(width=width)
        with starts.engine() as engine:
            model = engine.load(source.SerializeToString())
            before = sum(kilobytes("libllvmlite.so"))
            assert_matches(model.run(feed), peer(source, feed))
        assert sum(kilobytes("libllvmlite.so")) < before / 2
