"""A GPU that the driver lists, and that cannot be opened."""

import onnx
import pyopencl as cl
import pytest
from typer.testing import CliRunner

import flowengine as fe
from flowengine.cli.app import app
from flowengine.compat import providers
from flowengine.devices import discovery
from flowengine.devices.opencl import platforms
from tests.support.drivers import driver_error, own_warnings
from tests.support.nets import assert_matches, chain, peer

WARNING = r"opencl cannot be opened, so is not used: .*DEVICE_NOT_AVAILABLE"


class Unavailable:
    """It answers every query as the device does."""

    def __init__(self, device):
        self._device = device

    def __getattr__(self, name):
        return getattr(self._device, name)


@pytest.fixture
def gpus(opencl, monkeypatch):
    """The listed GPUs. The first is broken, and the second works."""
    device, context = platforms.list_devices()["opencl"], cl.Context
    listed = {"opencl": Unavailable(device), "opencl:1": device}

    def opening(devices):
        if isinstance(devices[0], Unavailable):
            raise driver_error("clCreateContext", cl.status_code.DEVICE_NOT_AVAILABLE)
        return context(devices)

    monkeypatch.setattr(discovery, "may_have_gpu", lambda: True)
    monkeypatch.setattr(platforms, "list_devices", lambda: listed)
    monkeypatch.setattr(platforms, "is_gpu", lambda device: True)
    monkeypatch.setattr(cl, "Context", opening)
    return listed


@pytest.mark.parametrize("others", [[], ["opencl:1"]])
def test_a_default_engine_warns_and_uses_the_other_devices(gpus, others):
    source, feed = chain()
    if not others:
        del gpus["opencl:1"]
    with pytest.warns(UserWarning, match=WARNING) as warned, fe.Engine() as engine:
        assert [device.name for device in engine._runtime.named] == ["cpu", *others]
        for name in ["cpu", *others]:
            assert_matches(engine.load(source, pins={"*": name}).run(feed), peer(source, feed))
    assert len(own_warnings(warned)) == 1


@pytest.mark.parametrize("options", [{"devices": ["cpu", "opencl"]}, {"discrete": ["opencl"]}])
def test_a_named_device_raises(gpus, options):
    with pytest.raises(fe.DeviceError, match=r"opencl: .*DEVICE_NOT_AVAILABLE"):
        fe.Engine(**options)


@pytest.mark.parametrize("command", [["run"], ["bench", "--seconds", "0.01"]])
def test_commands_go_on_without_it_unless_it_is_named(gpus, tmp_path, command):
    del gpus["opencl:1"]
    onnx.save(chain()[0], path := str(tmp_path / "model.onnx"))
    with pytest.warns(UserWarning, match=WARNING):
        assert CliRunner().invoke(app, [*command, path]).exit_code == 0
    assert CliRunner().invoke(app, [*command, path, "--devices", "opencl"]).exit_code == 1


def test_the_default_provider_is_a_gpu_that_opens(gpus):
    with pytest.warns(UserWarning, match=WARNING):
        assert providers.devices_of(providers.choose(None, None)) == ["opencl:1", "cpu"]
