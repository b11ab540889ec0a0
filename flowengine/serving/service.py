"""The server's core: answers each of the protocol's calls, whichever transport it came by."""

import importlib.metadata
import secrets
import time
from collections.abc import Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any

import anyio

from flowengine.async_engine import AsyncModel
from flowengine.devices.tensors.handle import DeviceHandle
from flowengine.inputs import listed
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array
from flowengine.serving.errors import Refusal
from flowengine.serving.limits import Admission, Limits
from flowengine.serving.metrics import Metrics
from flowengine.serving.protocol import VERSION, InferenceRequest, ModelCodec
from flowengine.serving.sequences import Client, Sequences
from flowengine.state import State

NO_DEVICE = "a model has no working device left"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "schedule_policy"]
_EXTENSIONS += ["sequence", "sequence(string_id)", "statistics"]


class Service:
    """The served models, with the limits, sequences and metrics that all their clients share.

    A method that describes something returns the protocol's answer as a dict, whose keys are the
    same in JSON and in protobuf.
    """

    def __init__(
        self,
        models: Mapping[str, AsyncModel],
        devices: Sequence[DeviceHandle],
        limits: Limits,
        token: str | None,
    ) -> None:
        self._models, self._token = models, token
        self._codecs = {n: ModelCodec(n, m.inputs, m.outputs, m.carried) for n, m in models.items()}
        self._version = importlib.metadata.version("flowengine")
        self.limits, self.admission, self.sequences = limits, Admission(limits), Sequences(limits)
        self.metrics = Metrics(
            models, devices, lambda: self.admission.requests.total, lambda: len(self.sequences)
        )

    def authorise(self, authorization: str) -> None:
        """Checks the value of a request's Authorization header, if the server has a token."""
        if self._token:
            scheme, _, given = authorization.partition(" ")
            is_right = secrets.compare_digest(given.encode(), self._token.encode())
            if not (is_right and scheme.lower() == "bearer"):
                problem = "send the server's token as 'Authorization: Bearer TOKEN'"
                raise Refusal(HTTPStatus.UNAUTHORIZED, problem)

    def find(self, name: str, version: str = "") -> ModelCodec:
        if name not in self._codecs:
            problem = f"there is no model {name!r}: the models are {list(self._codecs)}"
            raise Refusal(HTTPStatus.NOT_FOUND, problem)
        if version not in ("", VERSION):
            raise Refusal(HTTPStatus.NOT_FOUND, f"{name!r} has only version {VERSION}")
        return self._codecs[name]

    def is_ready(self, codec: ModelCodec | None = None) -> bool:
        """Whether that model has a working device. With none given, whether all have."""
        return all(self._models[each.name].has_devices for each in self._chosen(codec))

    def metadata(self) -> dict[str, Any]:
        return {"name": "flowengine", "version": self._version, "extensions": _EXTENSIONS}

    def configuration(self, codec: ModelCodec) -> dict[str, Any]:
        return codec.configuration(self.limits.sequence_idle)

    def index(self, only_ready: bool) -> list[dict[str, Any]]:
        """The entries of Triton's repository index."""
        entries = []
        for name, model in self._models.items():
            entry = {"name": name, "version": VERSION}
            if model.has_devices:
                entries.append(entry | {"state": "READY"})
            elif not only_ready:
                entries.append(entry | {"state": "UNAVAILABLE", "reason": NO_DEVICE})
        return entries

    def statistics(self, codec: ModelCodec | None) -> dict[str, Any]:
        """Of that model, or of all."""
        reports = [
            {"name": each.name, "version": VERSION, **self.metrics.statistics[each.name].report()}
            for each in self._chosen(codec)
        ]
        return {"model_stats": reports}

    async def infer(
        self, codec: ModelCodec, asked: InferenceRequest, client: Client
    ) -> dict[str, Array]:
        """The outputs, if the answer is within the limits. The caller holds a place in the queue.

        The request takes its place in its sequence before this first waits.
        """
        model, options, start = self._models[codec.name], asked.parameters, time.perf_counter_ns()
        priority = options.priority and 1 / options.priority  # 1 is the highest, and 0 means none
        limit = options.timeout / 1e6 or None

        async def run(state: State | None) -> dict[str, Array]:
            waited = time.perf_counter_ns() - start  # for its turn in its sequence
            left = limit and max(limit - waited / 1e9, 0)
            try:
                outputs = await model.run(
                    asked.inputs, priority=priority, timeout=left, state=state
                )
            except TimeoutError:
                raise TimeoutError(f"the request timed out after {limit} s") from None
            self.admission.check_answer(*asked.answer_bytes(outputs))
            ran = time.perf_counter_ns() - start - waited
            self.metrics.statistics[codec.name].add_run(waited, ran)
            return outputs

        if not options.sequence_id:
            return await run(await _new_state(model, asked.initial) if model.carried else None)
        if not model.carried:
            problem = f"{codec.name!r} carries nothing from one request to the next"
            raise InputError(f"{problem}: send no sequence_id, or serve it with --carry")
        if asked.initial and not options.sequence_start:
            problem = f"the sequence carries {listed(asked.initial)}"
            raise InputError(f"{problem}: only a request with sequence_start may give that")
        new_state = partial(_new_state, model, asked.initial)
        return await self.sequences.run(codec.name, options, client, new_state, run)

    def _chosen(self, codec: ModelCodec | None) -> list[ModelCodec]:
        return [codec] if codec else list(self._codecs.values())


async def _new_state(model: AsyncModel, initial: Mapping[str, Array]) -> State:
    if not initial:
        return model.new_state()
    return await anyio.to_thread.run_sync(model.new_state, initial)  # which may wait for memory
