"""Describes a device that takes the time that it is told to. `simulator/` has the device itself."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias

from flowengine.devices.device import ModelOutline
from flowengine.ops.errors import InputError
from flowengine.ops.graph import Workload
from flowengine.ops.sizes import Sizes

Duration: TypeAlias = Callable[
    [Sizes], float
]  # one workload's. DeviceError says that it is unknown


class KnownTimes(ABC):
    """Durations that depend only on the workload and its sizes, such as those of a trace."""

    @abstractmethod
    def of_model(
        self, model: ModelOutline, false_sizes: set[str]
    ) -> Mapping[Workload, Duration | str]:
        """For each workload that computes, its duration, or why it should go to another device.

        Requests will have the `false_sizes` that zeros give, and not those of real results.
        """


@dataclass(frozen=True)
class SimulatedDevice:
    """Describes a device for an engine's `devices`. Any number of engines may use one.

    `seconds` is a workload's duration: a number, or a function of the workload. With `bandwidth`,
    in bytes a second, the device has memory of its own. `supports` and `fail` are predicates on a
    workload; `fail` is asked at each execution, and true raises DeviceError in that request alone.
    With `seed`, each execution takes a random multiple of its duration, from 0.1 to 10.
    With `results="zeros"` it computes only what decides shapes, branches and loops.
    For `seconds` and `fail`, a workload also has `.model_name` and the request's real shapes.
    """

    name: str
    _: KW_ONLY
    seconds: float | Callable[[Any], float] | KnownTimes
    supports: Callable[[Workload], bool] | None = None
    bandwidth: float | None = None
    fail: Callable[[Any], bool] | None = None
    seed: int | None = None
    results: Literal["computed", "zeros"] = "computed"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name in ("", "reference", "host"):
            raise InputError(f"a simulated device cannot be named {self.name!r}")
        if not (callable(self.seconds) or isinstance(self.seconds, KnownTimes)):
            as_duration(self.seconds)
        if not (
            self.bandwidth is None or (isinstance(self.bandwidth, Real) and self.bandwidth > 0)
        ):
            raise InputError(f"bandwidth must be bytes a second, or None, got {self.bandwidth!r}")
        if not all(each is None or callable(each) for each in (self.supports, self.fail)):
            raise InputError("supports and fail must be functions of a workload, or None")
        if not (isinstance(self.results, str) and self.results in ("computed", "zeros")):
            raise InputError(f"results must be 'computed' or 'zeros', got {self.results!r}")


def as_duration(seconds: Any) -> float:
    if not (isinstance(seconds, Real) and 0 <= float(seconds) < math.inf):
        raise InputError(f"a duration must be a number of seconds, got {seconds!r}")
    return float(seconds)


def as_durations(seconds: list[Any]) -> list[float]:
    """Each run of a segment needs this, so plain numbers are checked all at once."""
    if {*map(type, seconds)} <= {float, int} and min(seconds) >= 0 and sum(seconds) < math.inf:
        return seconds
    return list(map(as_duration, seconds))
