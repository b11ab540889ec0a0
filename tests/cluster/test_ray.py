"""The example's job on a real Ray cluster. `make test-cluster` runs this, cut off from outside."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import ray

import flowengine as fe
from examples import cluster_batch
from tests.support.nets import chain, peer

ROWS, OUTPUT = 4096, "layer7/tanh:0"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    interfaces = psutil.net_if_stats()
    if any(interfaces[name].isup for _, name in socket.if_nameindex() if name != "lo"):
        pytest.fail("Ray would contact outside addresses: run `make test-cluster`")
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
    yield
    ray.shutdown()


@pytest.fixture
def job(tmp_path):
    """The model's path, the table, and the rows of a local run."""
    source, feed = chain(layers=8, width=256, rows=ROWS)
    onnx.save(source, path := str(tmp_path / "m.onnx"))
    table = {"id": np.arange(ROWS), "note": np.array([f"é{n}" for n in range(ROWS)], "O"), **feed}
    local = fe.BatchPredictor(path)(table)
    np.testing.assert_allclose(local[OUTPUT], peer(source, feed)[OUTPUT], atol=1e-5)
    rows = [{name: column[n] for name, column in table.items()} for n in range(ROWS)]
    return path, ray.data.from_items(rows, override_num_blocks=64), local


def assert_same_rows(rows, local):
    rows = sorted(rows, key=lambda row: row["id"])
    assert set(rows[0]) == set(local) == {"id", "note", OUTPUT}
    assert [(row["id"], row["note"]) for row in rows] == [(n, f"é{n}") for n in range(ROWS)]
    np.testing.assert_array_equal(np.stack([row[OUTPUT] for row in rows]), local[OUTPUT])


def actors():
    children = psutil.Process().children(recursive=True)
    alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return {child.pid for child in alive if "MapWorker" in " ".join(child.cmdline())}


def test_two_actors_return_the_rows_of_a_local_run_though_one_is_killed(job):
    path, table, local = job
    gate = Path(f"{path}.open")

    def hold_back(batch):
        """The second half of the table waits, so that the kill is sure to come midway."""
        while batch["id"][0] >= ROWS // 2 and not gate.exists():
            time.sleep(0.05)
        return batch

    held = table.map_batches(hold_back, batch_size=None, num_cpus=0.25)
    results = cluster_batch.predict(held, path, actors=2, cores=0.5, batch_size=32)
    rows = []
    for row in results.iter_rows():
        rows.append(row)
        if len(rows) == 1:
            first = actors()
            os.kill(min(first), signal.SIGKILL)
            gate.touch()
    assert len(first) == 2
    assert_same_rows(rows, local)


def test_the_example_from_parquet_to_parquet(job, tmp_path, monkeypatch):
    path, table, local = job
    table.write_parquet(source := str(tmp_path / "table"))
    monkeypatch.setattr(sys, "argv", ["cluster_batch.py", path, source, str(tmp_path / "result")])
    cluster_batch.main()
    assert_same_rows(ray.data.read_parquet(str(tmp_path / "result")).take_all(), local)


def test_an_instance_travels_to_tasks(job):
    path, table, local = job
    results = table.repartition(4).map_batches(fe.BatchPredictor(path), batch_size=64)
    assert_same_rows(results.take_all(), local)
