"""Stale and damaged entries, other processes, the size limit, and the commands."""

import errno
import json
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import flowengine as fe
from flowengine.cache import models
from flowengine.devices import cache
from flowengine.devices.cpu.jit import InstructionSet
from flowengine.devices.opencl.compiler import Compiler
from flowengine.devices.opencl.tunings import Tunings
from tests.api.test_cli import command  # noqa: F401
from tests.cache.conftest import dense, output_of, python, saved
from tests.support.drivers import WARNINGS_ARE_ERRORS
from tests.support.nets import assert_matches, peer

pytestmark = WARNINGS_ARE_ERRORS
RELEASED = Path(__file__).with_name("left_by_925962e")  # after a model was loaded and tuned
FEED = dense()[1]


def check(starts, path, source, is_hit, feed=FEED, **options):
    outputs, was_hit = starts.run(path, feed, **options)
    assert_matches(outputs, peer(source, feed))
    assert was_hit == is_hit


def overwrite(path, data):
    """In place, and with the old size and dates."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def with_data_file(folder, seed):
    folder.mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(dense(seed)[0], folder / "model.onnx", **options)
    return folder / "model.onnx"


# Stale entries


def test_a_retrained_file_of_the_same_name_size_and_date(starts, tmp_path):
    path = saved(tmp_path / "model.onnx", dense(0)[0])
    for seed, is_hit in (0, False), (0, True), (1, False), (1, True), (0, True):
        overwrite(path, dense(seed)[0].SerializeToString())
        check(starts, path, dense(seed)[0], is_hit)


def test_a_model_given_as_bytes(starts, tmp_path):
    data = bytearray(dense(0)[0].SerializeToString())
    check(starts, data, dense(0)[0], False)
    check(starts, saved(tmp_path / "same.onnx", dense(0)[0]), dense(0)[0], True)
    data[:] = dense(1)[0].SerializeToString()
    check(starts, data, dense(1)[0], False)


def test_changed_weights_beside_an_unchanged_graph(starts, tmp_path):
    first, second = (with_data_file(tmp_path / str(seed), seed) for seed in range(2))
    assert first.read_bytes() == second.read_bytes()
    check(starts, first, dense(0)[0], False)
    check(starts, first, dense(0)[0], True)
    overwrite(first.with_name("weights"), second.with_name("weights").read_bytes())
    check(starts, first, dense(1)[0], False)
    check(starts, second, dense(1)[0], True)
    shutil.rmtree(starts.folder / "sources")
    check(starts, with_data_file(tmp_path / "third", 2), dense(2)[0], False)


def test_a_hit_does_not_hide_missing_weights(starts, tmp_path):
    starts.run(path := with_data_file(tmp_path / "model", 0), FEED)
    with pytest.raises(fe.ModelError, match="load the model by its path"):
        starts.run(path.read_bytes(), FEED)
    path.with_name("weights").unlink()
    with pytest.raises(fe.ModelError, match="its data file 'weights' is missing"):
        starts.run(path, FEED)


@pytest.mark.parametrize("name", ["model.onnx", "weights"])
def test_a_file_that_changes_between_hashing_and_reading(starts, tmp_path, monkeypatch, name):
    old, new = (with_data_file(tmp_path / str(seed), seed).with_name(name) for seed in range(2))
    hook = "note_parsed" if name == "weights" else "find"
    if name == "model.onnx":
        saved(old, dense(0)[0]), saved(new, dense(1)[0])
    original, function = old.read_bytes(), getattr(models.ModelCache, hook)
    with monkeypatch.context() as patch:
        late = lambda *a: (function(*a), overwrite(old, new.read_bytes()))[0]  # noqa: E731
        patch.setattr(models.ModelCache, hook, late)
        starts.run(old.with_name("model.onnx"), FEED)
    overwrite(old, original)
    check(starts, old.with_name("model.onnx"), dense(0)[0], False)


def test_each_option_and_device_list_has_its_own_entry(starts):
    data = dense()[0].SerializeToString()
    choices = [
        {},
        {"precision": "fp16"},
        {"optimize": False},
        {"placement": "ordered"},
        {"fallback": False},
        {"outputs": ["x"]},
        {"pins": {"y": "reference"}},
        {"shapes": {"x": (2, 16)}},
        {"shapes": {"x": ("2", 16)}},
        {"engine": {"devices": ["reference"]}},
        {"engine": {"devices": ["cpu", "reference"]}},
    ]
    assert not any(starts.hits(data, FEED, **options) for options in choices)
    assert all(starts.hits(data, FEED, **options) for options in choices)
    assert starts.hits(data, FEED, {"threads": 1}, shapes={"x": np.array([2, 16])})


def test_a_data_file_that_only_a_constant_node_uses(starts, tmp_path):
    for seed, is_hit in (0, False), (0, True), (1, False):
        source, on_disk = dense(seed)[0], dense(seed)[0]
        weights = on_disk.graph.initializer.pop()
        node = onnx.helper.make_node("Constant", [], [weights.name], value=weights)
        on_disk.graph.node.insert(0, node)
        options = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(on_disk, tmp_path / "model.onnx", save_as_external_data=True, **options)
        check(starts, tmp_path / "model.onnx", source, is_hit)


def test_the_version_follows_an_archive_and_notices_an_upgrade(tmp_path, monkeypatch):
    archive, file = tmp_path / "app.zip", tmp_path / "package/module.py"
    monkeypatch.setattr(fe, "__loader__", SimpleNamespace(archive=archive))
    file.parent.mkdir()
    for folder, path in (archive / "flowengine", archive), (file.parent, file):
        monkeypatch.setattr(fe, "__path__", [str(folder)])
        hashes = []
        for code in "old", "new", "old":
            path.write_text(code)
            monkeypatch.setattr(fe, "_IMPORT_TIME", time.time())
            hashes.append(cache.source_hash())
        assert hashes[0] == hashes[2] != hashes[1]
        monkeypatch.setattr(fe, "_IMPORT_TIME", time.time() - 60)
        assert cache.source_hash() not in hashes


def test_nothing_is_written_after_an_upgrade(starts, monkeypatch):
    monkeypatch.setattr(models, "source_hash", lambda: "upgraded")
    starts.run(dense()[0].SerializeToString(), FEED)
    assert not starts.entries


@pytest.mark.parametrize("change", ["cpu", "features", "version"])
def test_another_cpu_or_version(starts, monkeypatch, change):
    source, host = dense()[0], InstructionSet.of_host()
    check(starts, data := source.SerializeToString(), source, False)
    if change == "version":
        monkeypatch.setattr(cache, "version", lambda: "next")
    else:
        fewer = host.features.rpartition(",")[0]
        other = {"cpu": "generic"} if change == "cpu" else {"features": fewer}
        monkeypatch.setattr(InstructionSet, "of_host", lambda: replace(host, **other))
    check(starts, data, source, False)
    check(starts, data, source, True)


def test_new_tunings_and_a_driver_that_refuses_its_old_code(opencl, starts, monkeypatch):
    source, engine = dense()[0], {"devices": ["opencl"]}
    check(starts, data := source.SerializeToString(), source, False, engine=engine)
    with starts.engine(**engine) as opened:
        opened._runtime.devices[0].tunings.update({"a product": "a tile"})
    check(starts, data, source, False, engine=engine)
    check(starts, data, source, True, engine=engine)

    def refuse(*arguments):
        raise fe.DeviceError("INVALID_BINARY")

    monkeypatch.setattr(Compiler, "load", refuse)
    check(starts, data, source, False, engine=engine)


# Damaged entries


def flipped(data, share):
    position = int(share * (len(data) - 1))
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize("width", [16, 512])
def test_a_damaged_entry_is_rebuilt(starts, width):
    source, feed = dense(width=width)
    starts.run(dense(1, width)[0].SerializeToString(), feed)
    [other] = starts.entries
    check(starts, data := source.SerializeToString(), source, False, feed)
    [entry] = set(starts.entries) - {other}
    good = entry.read_bytes()
    damages = [b"", good[:7], good[: len(good) // 2], good[:-1], good + b"\0", bytes(len(good))]
    damages += [other.read_bytes(), *(flipped(good, share) for share in (0, 0.002, 0.1, 0.9, 1))]
    for damaged in damages:
        entry.write_bytes(damaged)
        check(starts, data, source, False, feed)
        check(starts, data, source, True, feed)


def test_an_entry_with_a_good_checksum_that_names_other_code(starts):
    source = dense()[0]
    starts.run(data := source.SerializeToString(), FEED)
    [entry], disk = starts.entries, cache.DiskCache(starts.folder)
    old, new = b'"flowengine.ops.graph","Graph"', b'"subprocess",          "Popen"'
    contents = disk.get("models", entry.name).tobytes()
    assert old in contents
    disk.put("models", entry.name, contents.replace(old, new))
    with pytest.warns(UserWarning, match="compiled again: KeyError"):
        check(starts, data, source, False)
    check(starts, data, source, True)


KILLED = """
import contextlib, os, sys, flowengine as fe
from flowengine.devices import cache

@contextlib.contextmanager
def killed_half_way(path, replacing=cache.replacing):
    with replacing(path) as file:
        yield file
        if path.parent.name == "models":
            file.truncate(file.tell() // 2)
            os._exit(9)

cache.replacing = killed_half_way
with fe.Engine(["cpu"], cache_dir=sys.argv[1]) as engine:
    engine.load(sys.argv[2])
"""


def test_a_writer_that_is_killed_half_way(starts, tmp_path):
    source, feed = dense(width=512)
    process = python(KILLED, starts.folder, path := saved(tmp_path / "model.onnx", source))
    process.communicate()
    [half] = starts.entries
    assert process.returncode == 9 and half.stat().st_size > 2**19
    check(starts, path, source, False, feed)
    check(starts, path, source, True, feed)
    assert half.exists()  # its writer might still be at work
    os.utime(half, (0, time.time() - 3600))
    starts.run(dense()[0].SerializeToString(), FEED)
    assert not half.exists()


def test_a_cache_left_by_the_first_release(starts):
    shutil.copytree(RELEASED, starts.folder)
    old, source = list(starts.folder.glob("*/*")), dense()[0]
    check(starts, data := source.SerializeToString(), source, False)
    check(starts, data, source, True)
    for new in set(starts.folder.glob("*/*")) - set(old):  # even if its names were ours
        shutil.copy(next(RELEASED.glob("cpu/*")), new)
    check(starts, data, source, False)
    starts.run(dense(1)[0].SerializeToString(), FEED, {"cache_limit": 60_000})
    [tuning] = starts.folder.glob("opencl/tuning-*")
    assert starts.nbytes <= 60_000 + tuning.stat().st_size and not all(map(Path.exists, old))
    device = json.loads(tuning.read_text())["device"]
    assert Tunings(tuning.parent, device).tiles == {"float32(1, n, 16) over (16)": "8x1x16"}


# Other processes and users

FILLING = """
import sys, flowengine as fe
from tests.cache.conftest import dense
from tests.support.nets import assert_matches, peer
print(flush=True), sys.stdin.readline()
for seed in [0, 1, 2] * 6:
    source, feed = dense(seed, 512)
    with fe.Engine(["cpu"], cache_dir=sys.argv[1], cache_limit=3_000_000) as engine:
        assert_matches(engine.load(source.SerializeToString()).run(feed), peer(source, feed))
"""


def test_processes_fill_trim_and_clear_one_cache_at_once(starts):
    processes = [python(FILLING, starts.folder) for _ in range(3)]
    assert all(process.stdout.readline() for process in processes)
    for process in processes:
        print(file=process.stdin, flush=True)
    while any(process.poll() is None for process in processes):
        shutil.rmtree(starts.folder, ignore_errors=True)
        time.sleep(0.2)
    assert list(map(output_of, processes)) == [""] * 3


def test_a_folder_that_is_removed_while_it_is_being_made(tmp_path, monkeypatch):
    def removed_meanwhile(path, **options):
        monkeypatch.undo()
        raise FileExistsError(errno.EEXIST, "File exists")

    monkeypatch.setattr(type(tmp_path), "mkdir", removed_meanwhile)
    (disk := cache.DiskCache(tmp_path)).put("cpu", "0" * 32, b"code")
    assert disk.get("cpu", "0" * 32).tobytes() == b"code"


def test_a_model_outlives_its_entry(starts, command):  # noqa: F811
    source, feed = dense(width=512)
    starts.run(source.SerializeToString(), feed)
    with starts.engine() as engine:
        model = engine.load(source.SerializeToString())
        code, text = command(f"cache --clear --cache-dir {starts.folder}")
        if sys.platform == "win32":  # which keeps a file while it is mapped
            [entry] = starts.entries
            assert code == 1 and entry.name in text and starts.nbytes == entry.stat().st_size
        else:
            assert code == 0 and not starts.nbytes
        assert starts.parses == 1
        assert_matches(model.run(feed), peer(source, feed))


def test_a_full_disk_costs_a_warning(starts, small_files):
    source, feed = dense()
    starts.run(source, feed)  # for the kernels
    with pytest.warns(UserWarning, match="cannot write to the model cache"), small_files():
        check(starts, source.SerializeToString(), source, False)
    assert not starts.entries


def test_a_filled_cache_works_read_only_from_another_path(starts, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")  # permissions would not stop root

    before = os.umask(0o022)
    starts.run(with_data_file(tmp_path / "built", 0), FEED)
    os.umask(before)
    (tmp_path / "built").rename(tmp_path / "deployed")
    starts.folder = starts.folder.rename(tmp_path / "image")
    for path in starts.folder, *starts.folder.rglob("*"):  # other users may read them
        mode = 0o005 if path.is_dir() else 0o004
        assert sys.platform == "win32" or path.stat().st_mode & 0o007 == mode
    for name in "os.mkdir", "os.utime", "flowengine.devices.cache.replacing":
        monkeypatch.setattr(name, refuse)
    check(starts, tmp_path / "deployed/model.onnx", dense()[0], True)


# The limit


def test_the_least_recently_used_entries_are_dropped(starts):
    def hits(seed):
        source, feed = dense(seed, 512)
        time.sleep(0.02)  # a tick of the file system's clock
        return starts.hits(source.SerializeToString(), feed, {"cache_limit": 3_500_000})

    (starts.folder / "models").mkdir(parents=True)
    (own := starts.folder / "models/notes.txt").write_text("not an entry")
    assert [hits(seed) for seed in (0, 1, 2, 0, 3)] == [False, False, False, True, False]
    assert 3 * 2**20 < starts.nbytes <= 3_500_000 and own.exists()
    assert [hits(seed) for seed in (0, 2, 3, 1)] == [True, True, True, False]
    assert all(used.with_suffix("").exists() for used in starts.folder.glob("models/*.used"))


def test_a_model_over_the_limit_warns_and_evicts_nothing(starts):
    starts.run(dense()[0].SerializeToString(), FEED)
    before, (source, feed) = starts.entries, dense(width=512)
    with pytest.warns(UserWarning, match="larger than cache_limit"):
        starts.run(source.SerializeToString(), feed, {"cache_limit": 10**6})
    assert starts.entries == before


def test_a_limit_of_zero_writes_nothing(starts, monkeypatch):
    monkeypatch.setenv("FLOWENGINE_CACHE_LIMIT", "0")
    starts.run(dense()[0].SerializeToString(), FEED)
    assert not starts.folder.exists()
    monkeypatch.setenv("FLOWENGINE_CACHE_LIMIT", "lots")
    with pytest.raises(fe.InputError, match="FLOWENGINE_CACHE_LIMIT must be a number of bytes"):
        starts.engine()
    with pytest.raises(fe.InputError, match="cache_limit must be a number of bytes"):
        starts.engine(cache_limit=-1)


# The commands


def test_compile_fills_the_cache_for_a_load_with_the_same_options(starts, command):  # noqa: F811
    where = f"--cache-dir {starts.folder}"
    saved(path := Path("dense.onnx"), dense()[0])
    assert command(f"compile one.onnx dense.onnx --devices cpu {where}")[0] == 0
    flags = "--precision fp16 --no-optimize --no-fallback --pin y=cpu --output y:0 --shape x=n,16"
    assert command(f"compile dense.onnx --devices cpu --placement ordered {flags} {where}")[0] == 0
    options = {"precision": "fp16", "optimize": False, "fallback": False, "placement": "ordered"}
    options |= {"pins": {"y": "cpu"}, "outputs": ["y:0"], "shapes": {"x": ("n", 16)}}
    assert starts.hits(path, FEED) and starts.hits(path, FEED, **options)

    starts.entries[0].with_name("0" * 32).write_bytes(b"\xff")
    code, text = command(f"cache {where}")
    assert code == 0 and (text.count("dense.onnx"), text.count("one.onnx")) == (2, 1)
    assert all(word in text for word in ("fp16", "cpu kernels", "(unreadable)", "limit is 10 GB"))
    assert command(f"cache --clear {where}")[0] == 0
    assert "holds 0 B" in command(f"cache {where}")[1]


@pytest.mark.parametrize(
    "line, problem",
    [
        ("one.onnx --cache-dir one.onnx", "cannot write to the model cache"),
        ("one.onnx --shape 4x16", "--shape takes NAME=VALUE"),
        ("one.onnx --shape x=4x16x1", "must have as many axes"),
        ("missing.onnx", "cannot read model"),
    ],
)
def test_compile_fails_if_nothing_was_cached(command, line, problem):  # noqa: F811
    code, text = command(f"compile {line}")
    assert code == 1 and problem in text
