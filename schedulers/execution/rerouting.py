"""Starts a request again on another route, when a device is lost or has no memory for it.

A request fails with a lost device only if it was computing there, or has nowhere else to go.
"""

from collections.abc import Sequence

from flowengine.devices.device import Device
from flowengine.devices.errors import DeviceError, OutOfMemoryError
from flowengine.schedulers.execution.request import GraphRun, Request


class Rerouted(DeviceError):
    """Ends one attempt at a request. `run` catches it, and makes the next."""


def before_job(request: Request, run: GraphRun, device: Device) -> None:
    """Raises if the device was lost while the request waited for it."""
    if request.engine.health.is_lost(device):
        _leave_route(request, run)
        raise request.engine.health.error(device)


def after_failure(
    request: Request,
    run: GraphRun,
    devices: Sequence[Device],
    error: DeviceError,
    was_computing: bool = False,
) -> None:
    """`error` came from one of `devices`. If this returns, the caller raises it as it is."""
    if isinstance(error, Rerouted):
        return
    if isinstance(error, OutOfMemoryError) and any(each.memory.can_fill_up for each in devices):
        _leave_route(request, run)
    health = request.engine.health
    for device in devices:
        health.examine(device, error)
        if device in health.lost:
            if not was_computing:
                _leave_route(request, run)
            raise health.error(device) from error


def _leave_route(request: Request, run: GraphRun) -> None:
    """It returns only if there is no other route."""
    assert run.route
    request.avoided = (*request.avoided, run.route)
    if run.router.placer.can_run(request.avoided):
        raise Rerouted
