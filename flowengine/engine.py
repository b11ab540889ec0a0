"""The blocking interface."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from flowengine.devices.sync.cleanup import call_with_cleanup
from flowengine.devices.tensors.handle import DeviceHandle, Tensor
from flowengine.importers import Source
from flowengine.importers.interface import OpenShapes
from flowengine.inputs import WhenFull, drops_oldest
from flowengine.model import LoadedModel, Retry, Shapes
from flowengine.ops.errors import RankChanged
from flowengine.options import DeviceChoice, EngineOptions, LoadOptions
from flowengine.runtime import Runtime
from flowengine.schedulers.execution import blocking
from flowengine.schedulers.execution.rerouting import Rerouted
from flowengine.schedulers.tracing.trace import MAX_SPANS, Trace
from flowengine.streams import Stream
from flowengine.variants import Variants

if TYPE_CHECKING:
    from flowengine.schedulers.inspection.plan import Plan
    from flowengine.state import State, Turn

T = TypeVar("T")


class Model(LoadedModel):
    """A loaded model. Any number of threads may run it at once."""

    def run(
        self,
        inputs: Any,
        *,
        into: Mapping[str, Any] | None = None,
        keep_on_device: bool = False,
        priority: float = 0,
        timeout: float | None = None,
        state: "State | None" = None,
        tag: str | None = None,
    ) -> dict[str, Any]:
        """Runs one request, and returns arrays that belong to the caller.

        `inputs` is a dict of arrays or handles, or a bare one if the model has one input. `into`
        gives outputs the handles or arrays to which they are written. With `keep_on_device` the
        other outputs are handles, for the caller to release. Higher `priority` goes first.
        `timeout` is in seconds, includes queueing, and raises TimeoutError. `state` comes from
        `new_state`, and takes on the carried outputs if the run succeeds. `tag` is any short text,
        by which traces and reports show the request.
        """
        if state is None and not self.carried:
            return self._run(inputs, into, keep_on_device, priority, timeout, tag, None)
        turn = self._turn(state)
        run = partial(self._run, inputs, into, keep_on_device, priority, timeout, tag, turn)
        return call_with_cleanup(run, turn.end)

    def _run(
        self,
        inputs: Any,
        into: Mapping[str, Any] | None,
        keep_on_device: bool,
        priority: float,
        timeout: float | None,
        tag: str | None,
        turn: "Turn | None",
    ) -> dict[str, Any]:
        request = retry = None
        try:
            while True:
                request, life = self._request(
                    inputs, into, keep_on_device, priority, timeout, tag, turn, retry
                )
                request.record("running")
                try:
                    outputs = blocking.run(request, life)
                    break
                except (RankChanged, Rerouted) as change:
                    retry = Retry.after(request, retry, change)
            results = self._signature.results(outputs, into, keep_on_device)
            if turn:
                turn.commit()
        except BaseException as error:
            self._failed(request, error)
            raise
        request.record("done")
        return results

    def prepare(self, shapes: Shapes = None, *, measure: bool = False) -> None:
        """Waits until the model has been compiled, measured and placed on all its devices.

        The shapes are those at which it is measured. Inputs of fixed shape may be left out. With
        `measure` it is timed even if placing it did not need that, for its plan's predictions.
        """
        blocking.run(*self._preparation(shapes, measure))

    def plan(self, shapes: Shapes = None) -> "Plan":
        """What an idle engine would run for these input shapes, once the model is prepared."""
        self.prepare(shapes)
        return self._plan(shapes)

    def stream(
        self,
        items: Iterable[T],
        *,
        max_in_flight: int | None = None,
        ordered: bool = True,
        when_full: WhenFull = "wait",
        return_exceptions: bool = False,
        priority: float = 0,
        timeout: float | None = None,
        state: "State | None" = None,
        deadline: float | None = None,
        tag: Callable[[T], str] | None = None,
    ) -> Stream[T]:
        """`Engine.stream`, with `run` as the function. It yields (inputs, outputs)."""
        run = partial(self.run, priority=priority, timeout=timeout, state=state)
        source = self._runtime.item_source(self._window(max_in_flight, state), deadline, tag)
        return Stream(run, items, source, ordered, drops_oldest(when_full), return_exceptions)


class Engine:
    """Owns devices and threads, and loads models onto them. Safe to share between threads.

    `devices` are names in order of preference; the default is cpu and each OpenCL GPU. `threads`
    bounds the threads that compute on cpu, and `max_requests` the requests that run at once.
    `memory_limit` is in bytes for each device. The OpenCL devices in `discrete` keep to memory of
    their own, even if they could share the host's. `cache_dir` keeps compiled models, up to
    `cache_limit` bytes.
    """

    def __init__(
        self,
        devices: Sequence[DeviceChoice] | None = None,
        *,
        threads: int | None = None,
        max_requests: int | None = None,
        memory_limit: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        discrete: Sequence[str] = (),
        cache_limit: int | None = None,
    ) -> None:
        self._runtime = Runtime(
            EngineOptions(
                devices, threads, max_requests, memory_limit, cache_dir, discrete, cache_limit
            )
        )

    def load(
        self,
        source: Source,
        *,
        placement: str = "auto",
        pins: Mapping[str, str] | None = None,
        fallback: bool = True,
        outputs: Sequence[str] | None = None,
        optimize: bool = True,
        precision: str = "exact",
        signature: str | None = None,
        shapes: OpenShapes | None = None,
        constants: Mapping[str, Any] | None = None,
        carry: Mapping[str, str] | None = None,
        name: str | None = None,
    ) -> Model:
        """Reads, optimises and compiles a model, once for all its input shapes.

        `pins` maps globs on node names to devices. `fallback=False` refuses a model that would need
        the reference device. `outputs` may name intermediate tensors. `precision="fast"` lets
        devices multiply in 16 bits, and `"fp16"` stores weights and activations as float16.
        `shapes` replaces the shapes that the file declares for its inputs: an axis is an extent, or
        a name to leave it open. `constants` fixes inputs. `carry` maps outputs to the inputs that
        they feed in the next run on a state. `name` is for traces, reports and errors, and is the
        file's stem by default.
        """
        options = LoadOptions(
            placement,
            pins,
            fallback,
            outputs,
            optimize,
            precision,
            signature,
            shapes,
            constants,
            carry,
        )
        return Model(Variants(self._runtime, source, options, name))

    def stream(
        self,
        fn: Callable[[T], Any],
        items: Iterable[T],
        *,
        max_in_flight: int | None = None,
        ordered: bool = True,
        when_full: WhenFull = "wait",
        return_exceptions: bool = False,
        deadline: float | None = None,
        tag: Callable[[T], str] | None = None,
    ) -> Stream[T]:
        """Calls `fn` on several items at once, in threads, and yields (item, result).

        At most `max_in_flight` items have been started but not consumed. Then reading waits, or
        with "drop_oldest" goes on and keeps only the newest item. A failure is raised in its turn,
        or with `return_exceptions` yielded as the result. Leaving the stream cancels `fn`'s runs.

        An item that is not yielded within `deadline` seconds of being read is dropped, and its
        runs are cancelled. `tag` gives the text by which traces show an item and its runs.
        """
        source = self._runtime.item_source(self._runtime.window(max_in_flight), deadline, tag)
        return Stream(fn, items, source, ordered, drops_oldest(when_full), return_exceptions)

    def device(self, name: str) -> DeviceHandle:
        """One of the engine's devices, on which to allocate and import tensors."""
        return self._runtime.handles.device(name)

    def transfer(
        self, tensor: Tensor, device: DeviceHandle | str, *, copy: bool | None = None
    ) -> Tensor:
        """The same as `tensor.to(device, copy=copy)`."""
        return self._runtime.handles.transfer(tensor, device, copy)

    def trace(
        self, *, per_workload: bool = False, max_spans: int = MAX_SPANS
    ) -> AbstractContextManager[Trace]:
        """Records what the devices do during a `with` block."""
        return self._runtime.trace(per_workload, max_spans)

    def span(self, name: str) -> AbstractContextManager[None]:
        """Records a `with` block of your own code in the open traces, if there are any."""
        return self._runtime.span(name)

    def close(self) -> None:
        """Makes running requests raise ClosedError, and waits until the devices have stopped."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
