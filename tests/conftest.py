import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import flowengine as fe
from flowengine.devices import discovery
from flowengine.devices.cpu.jit import InstructionSet
from flowengine.devices.opencl import platforms
from tests.support.drivers import act_as
from tests.support.guard_pages import guarded


def pytest_report_header():
    return [f"{name}: {text}" for name, text in discovery.describe_all().items()]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that use an OpenCL device, through a fixture or a parameter."""
    for item in items:
        if "opencl" in item.fixturenames or "opencl" in item.name.partition("[")[2]:
            item.add_marker("opencl")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory, worker_id):
    """It is new in each run of the tests, whose workers share it. A nested run has its own."""
    own = tmp_path_factory.getbasetemp()
    of_the_run = own if worker_id == "master" else own.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOWENGINE_CACHE_DIR", str(of_the_run / "cache"))
        yield


@pytest.fixture(scope="session")
def opencl():
    """The names of the OpenCL devices. In CI the first must be there, and open."""
    try:
        fe.Engine(["opencl"]).close()
        return list(platforms.list_devices())
    except fe.DeviceError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


class FourLanes(InstructionSet):
    """The same instructions on 128-bit vectors. Unlike SSE, it keeps the float16 conversions."""

    @property
    def target(self):
        return replace(super().target, lanes=4, byte_dot=None)


def narrower(host):
    if host.target.lanes == 16:
        return host.capped("avx2")
    return FourLanes(host.triple, host.cpu, host.features)


def open_variant(request):
    """Each device as it is. A name with a suffix acts as that other kind of hardware does."""
    name, _, variant = request.param.removesuffix("-guarded").partition("-")
    if name == "opencl":
        request.getfixturevalue("opencl")
    with pytest.MonkeyPatch.context() as patch:
        if name == "opencl" and variant:
            act_as(variant, patch)
        if variant == "narrow":
            narrow = narrower(InstructionSet.of_host())
            patch.setattr(InstructionSet, "of_host", lambda: narrow)
        engine = fe.Engine([name], threads=2, discrete=[name] * (variant == "discrete"))
        return guarded(engine) if request.param.endswith("-guarded") else engine


@pytest.fixture(scope="session", params=["reference", "cpu", "opencl"])
def engine(request):
    with open_variant(request) as engine:
        yield engine


VARIANTS = ["reference", "cpu", "cpu-narrow", "opencl-cpu", "opencl-integrated", "opencl-discrete"]
VARIANTS += ["cpu-guarded", "cpu-narrow-guarded"]


@pytest.fixture(scope="session", params=VARIANTS)
def any_tiling(request):
    with open_variant(request) as engine:
        yield engine


@pytest.fixture(params=["reference", "cpu", "opencl", "opencl-discrete"])
def any_memory(request):
    """A fresh engine, so that its counts start at 0, and its one device."""
    with open_variant(request) as engine:
        yield engine, engine.device(request.param.partition("-")[0])


@pytest.fixture(scope="session")
def cpu():
    with fe.Engine(["cpu"], threads=2) as engine:
        yield engine


def in_order(engine):
    """Makes `ordered` its default, so that where things run does not depend on measurements."""
    engine.load = partial(engine.load, placement="ordered")
    return engine


@pytest.fixture(scope="session")
def both(opencl):
    with in_order(fe.Engine(["cpu", "opencl"], threads=2)) as engine:
        yield engine


@pytest.fixture(scope="session")
def apart(opencl):
    with in_order(fe.Engine(["cpu", "opencl"], threads=2, discrete=["opencl"])) as engine:
        yield engine


@pytest.fixture(scope="session")
def model_folder():
    if not os.environ.get("FLOWENGINE_TEST_MODELS"):
        pytest.skip("FLOWENGINE_TEST_MODELS does not name a folder of public models")
    return Path(os.environ["FLOWENGINE_TEST_MODELS"])


@pytest.fixture(scope="session")
def downloads():
    if not os.environ.get("FLOWENGINE_TEST_DOWNLOADS"):
        pytest.skip("FLOWENGINE_TEST_DOWNLOADS is not set")


@pytest.fixture
def small_files():
    """Within its block, writing a file fails after its first bytes, as on a full disk."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def limited():
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited
