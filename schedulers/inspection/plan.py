"""The plan as users see it."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING, Any

from flowengine.schedulers.inspection.describe import Description, as_dag
from flowengine.schedulers.inspection.dot import as_dot
from flowengine.schedulers.inspection.stage_plans import GraphPlanners, plan_of_model
from flowengine.schedulers.inspection.text import PlanText
from flowengine.schedulers.planning.compiled import CompiledModel
from flowengine.schedulers.planning.plan import StagePlan

if TYPE_CHECKING:
    import networkx as nx


class Plan:
    """What a model does for one set of input shapes: where its work runs, and in what memory."""

    def __init__(
        self, first_stage: StagePlan, compiled: CompiledModel, planners: GraphPlanners
    ) -> None:
        self.first_stage, self.model, self.model_name = first_stage, compiled.model, compiled.name
        self._weights, self._planners = compiled.weights, planners
        self.schedule, self.sizes = first_stage.schedule, first_stage.sizes

    @property
    def dag(self) -> nx.DiGraph[Any]:
        """A read-only DAG of the model's segments, transfers and deferred nodes."""
        return as_dag(self.schedule)

    def to_dict(self) -> dict[str, Any]:
        """Where everything runs and why, what is transferred, and the memory. Ready for JSON."""
        return Description(plan_of_model(self.first_stage, self._planners), self._weights).as_dict()

    def describe(self, *, full: bool = False) -> str:
        """A readable table. Unless it is `full`, long lists and names are cut short."""
        return "\n".join(PlanText(self.to_dict(), full).lines())

    def to_dot(self) -> str:
        """The workloads' DAG for Graphviz, coloured by device."""
        return as_dot(self.to_dict())

    def __str__(self) -> str:
        return self.describe()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.describe())}</pre>"
