"""What the passes that recognise a spelt-out op share."""

from flowengine.ops.elementwise import Elementwise
from flowengine.ops.graph import Value, Workload
from flowengine.ops.reductions import Reduce


class NoMatch(Exception):
    """Raised as soon as the graph turns out not to match a pattern."""


class Matcher:
    """Matches a pattern backwards from its last workload. `passed` lists the workloads matched."""

    def __init__(self, last: Workload) -> None:
        self.last = last
        self.passed: list[Workload] = []

    def producer(self, value: Value, name: str) -> Workload:
        workload = value.producer
        if workload is None or name_of(workload) != name or workload.pin != self.last.pin:
            raise NoMatch
        self.passed.append(workload)
        return workload

    def beside_number(self, value: Value, name: str) -> tuple[Value, float]:
        """The two operands of `name(x, number)`. A sum or product may have them swapped."""
        a, b = self.producer(value, name).inputs
        if name in ("add", "mul") and number_in(b) is None:
            a, b = b, a
        number = number_in(b)
        if number is None:
            raise NoMatch
        return a, number

    def factors(self, value: Value) -> list[Value]:
        """The operands of a product, or else just the value."""
        is_product = name_of(value.producer) == "mul"
        return list(self.producer(value, "mul").inputs) if is_product else [value]

    def row_mean_of(self, value: Value) -> Value:
        workload = self.producer(value, "reduce_mean")
        expect(workload.op == Reduce("mean", (value.type.rank - 1,)))
        return workload.inputs[0]


def name_of(workload: Workload | None) -> str:
    """What the workload does. A formula has a name only if it is one plain call."""
    if workload is not None and isinstance(workload.op, Elementwise):
        return workload.op.formula.plain_function or ""
    return workload.op.name if workload else ""


def number_in(value: Value) -> float | None:
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else None


def expect(condition: bool) -> None:
    if not condition:
        raise NoMatch
