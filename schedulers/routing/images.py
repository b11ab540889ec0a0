"""Makes a model's routers: by compiling its graph, or from the image of an earlier compilation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from flowengine.devices.device import Device
from flowengine.devices.memory.buffers import Memory
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.ops.graph import Body
from flowengine.schedulers.placement.candidates import Candidates
from flowengine.schedulers.planning.compiled import CompiledModel, Contents
from flowengine.schedulers.planning.schedule import Schedule
from flowengine.schedulers.routing.auto_placer import AutoPlacer, InBackground
from flowengine.schedulers.routing.engine_context import EngineContext
from flowengine.schedulers.routing.router import Router
from flowengine.schedulers.tracing.trace import ModelLabel


class Image(NamedTuple):
    """A graph just after it was compiled, and before anything was measured or run.

    It is plain data, apart from its devices' `live_parts`, and nothing in it changes later.
    """

    candidates: Candidates
    contents: Contents
    schedule: Schedule | None  # None if the placement has to be measured first
    bodies: dict[Body, Image]


class RouterMaker:
    """The body of each If and Loop is placed and compiled as a model of its own."""

    def __init__(
        self,
        label: ModelLabel,
        devices: Sequence[Device],
        policy: str,
        context: EngineContext,
        in_background: InBackground,
        models: list[CompiledModel],
    ) -> None:
        """It adds to `models` each one that may hold memory, for the caller to free."""
        self._host = next(device for device in devices if not device.memory.isolation)
        self._policy, self._context, self._in_background = policy, context, in_background
        self._label, self._models, self._weights = label, models, Counter[Memory]()

    def compile(self, candidates: Candidates, cancellation: Cancellation) -> tuple[Router, Image]:
        placer, routers, images = self._placer(candidates), {}, {}
        for body, inner in candidates.bodies.items():
            routers[body], images[body] = self.compile(inner, cancellation)
        schedule = placer.compile_first(cancellation)
        image = Image(candidates, placer.compiled.contents(), schedule, images)
        placer.open(schedule, cancellation)
        return Router(placer, self._context, routers), image

    def restore(self, image: Image, cancellation: Cancellation) -> Router:
        placer = self._placer(image.candidates)
        routers = {body: self.restore(inner, cancellation) for body, inner in image.bodies.items()}
        placer.compiled.restore(image.contents, cancellation)
        placer.open(image.schedule, cancellation)
        return Router(placer, self._context, routers)

    def _placer(self, candidates: Candidates) -> AutoPlacer:
        context = self._context
        compiled = CompiledModel(
            candidates.graph, self._label, self._host, context.budget, context.tracer, self._weights
        )
        self._models.append(compiled)
        return AutoPlacer(self._policy, candidates, compiled, context, self._in_background)
