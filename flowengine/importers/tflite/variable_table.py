"""Finds a TFLite model's variables: the tensors that keep their values from one run to the next.

The format has two kinds. A *variable tensor* is an operand that a recurrent operator updates in
place. A *resource variable* has a name, and is read and assigned through a *handle*, which
VAR_HANDLE makes and which IF and WHILE can pass to their subgraphs.
"""

import itertools
from collections.abc import Container

from flowengine.importers.tflite.model import Model, Operator, Subgraph, Tensor
from flowengine.importers.tflite.names import resource_key
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.types import require


class VariableTable:
    """Names each variable, and knows which tensors stand for it and which subgraphs assign it."""

    def __init__(self, model: Model, shared: Container[str] = ()) -> None:
        """`shared` has the keys of the resource variables that other signatures may assign."""
        self.origins: dict[str, int | str] = {}  # a variable tensor's number, or a resource's key
        self.tensors: dict[str, Tensor] = {}  # for each variable, one that has its declared type
        self.initialisers: list[Subgraph] = []  # those of CALL_ONCE, in order
        self._model, self._shared = model, shared
        self._resources: dict[str, str] = {}  # by key
        self._names: dict[tuple[int, int], str] = {}  # by the numbers of a subgraph and a tensor
        self._assigned: dict[int, set[str]] = {}  # by each subgraph, or by those that it runs
        self._used: set[str] = set()  # so far, other than by an initialiser
        main = model.main
        self._taken = {name for name, _ in main.inputs + main.outputs}
        self._taken |= {
            tensor.name for tensor in main.tensors if not (tensor.is_variable or tensor.is_handle)
        }
        self._walk(main, is_initialiser=False)
        # Those that a run may change, each with a name for its next value. The rest are constants.
        self.carried = {
            name: self._new_name(f"{name}:next")
            for name in self.tensors
            if name in self._assigned[main.number] or self.origins[name] in shared
        }

    def is_resource(self, name: str) -> bool:
        return name in self._resources.values()

    def name_at(self, source: Subgraph, tensor: int) -> str | None:
        """The variable that a tensor is, or is a handle of."""
        return self._names.get((source.number, tensor))

    def assigned_by(self, operator: Operator) -> list[str]:
        """The variables that an operator's subgraphs may assign, and that outlast one call of them.

        As in LiteRT, a subgraph's own variable tensors start anew each time the operator runs.
        They last only from one round of a WHILE to the next.
        """
        callees = [] if operator.kind == "CALL_ONCE" else operator.callees
        names = set().union(*(self._assigned[number] for number in callees))
        return sorted(names if operator.kind == "WHILE" else filter(self.is_resource, names))

    def _walk(self, source: Subgraph, is_initialiser: bool) -> None:
        """Visits the operators in the order in which they run."""
        assigned = self._assigned.setdefault(source.number, set())
        for operator in source.operators:
            assigned.update(self._variable_tensors(source, operator.inputs))
            try:
                match operator.kind:
                    case "VAR_HANDLE":
                        self._add_handle(source, operator)
                    case "READ_VARIABLE" | "ASSIGN_VARIABLE":
                        self._add_access(source, operator, is_initialiser)
                    case "CALL_ONCE":
                        self._add_initialiser(source, operator)
                    case _ if operator.callees:
                        self._add_call(source, operator, is_initialiser)
            except (ModelError, UnsupportedError) as error:
                where = f"node {source.name_of(operator)!r} ({operator.kind})"
                raise type(error)(f"{where}: {error}") from None
        self._variable_tensors(source, [number for _, number in source.outputs])

    def _variable_tensors(self, source: Subgraph, numbers: list[int]) -> list[str]:
        """Their names. One that is also an input of its subgraph is given anew in each run."""
        given = {number for _, number in source.inputs}
        found = [n for n in numbers if n != -1 and source.tensors[n].is_variable and n not in given]
        for number in found:
            if self.name_at(source, number) is None:
                name = self._new_name(source.tensors[number].name)
                self._bind(source, number, name)
                self.tensors[name], self.origins[name] = source.tensors[number], number
        return [self._names[source.number, number] for number in found]

    def _add_handle(self, source: Subgraph, operator: Operator) -> None:
        require(len(operator.outputs) == 1, "it must give one handle")
        container, name = (operator.options.get(n) or b"" for n in ("container", "shared_name"))
        if (key := resource_key(container, name)) not in self._resources:
            path = b"/".join(filter(None, (container, name))).decode(errors="replace")
            self._resources[key] = self._new_name(path or "variable")
            self.origins[self._resources[key]] = key
        self._bind(source, operator.outputs[0], self._resources[key])

    def _add_access(self, source: Subgraph, operator: Operator, is_initialiser: bool) -> None:
        ends = [*operator.inputs, *operator.outputs]
        require(len(ends) == 2 and -1 not in ends, "it needs a handle and a value")
        name, tensor = self.name_at(source, ends[0]), source.tensors[ends[1]]
        if name is None:
            raise ModelError("its first operand is no handle from a VAR_HANDLE")
        has_value = name in self.tensors or self.origins[name] in self._shared
        if operator.kind == "ASSIGN_VARIABLE":
            self._assigned[source.number].add(name)
        elif not has_value and source is self._model.main:
            raise ModelError(
                f"variable {name!r} is read before anything assigns it. "
                "It needs an initial value from a CALL_ONCE in the same signature"
            )
        if is_initialiser and name in self._used:
            raise UnsupportedError(f"variable {name!r} is used before its CALL_ONCE")
        if not is_initialiser:
            self._used.add(name)
        if name not in self.tensors or (tensor.quant and not self.tensors[name].quant):
            self.tensors[name] = tensor

    def _add_initialiser(self, source: Subgraph, operator: Operator) -> None:
        if source is not self._model.main:
            raise UnsupportedError("it is supported only in the main subgraph")
        require(len(operator.callees) == 1, "it names no subgraph")
        callee = self._model.subgraphs[operator.callees[0]]
        require(not (callee.inputs or callee.outputs), "its subgraph may have no inputs or outputs")
        if all(callee is not each for each in self.initialisers):
            self.initialisers.append(callee)
            self._walk(callee, is_initialiser=True)

    def _add_call(self, source: Subgraph, operator: Operator, is_initialiser: bool) -> None:
        """Follows handles into the operator's subgraphs, and out of them again."""
        operands = operator.inputs[1:] if operator.kind == "IF" else operator.inputs
        for callee in (self._model.subgraphs[number] for number in operator.callees):
            self._pass(source, operands, callee, [number for _, number in callee.inputs])
            self._walk(callee, is_initialiser)
            self._pass(callee, [number for _, number in callee.outputs], source, operator.outputs)
        if operator.kind == "WHILE":
            self._pass(source, operands, source, operator.outputs)
        self._assigned[source.number].update(filter(self.is_resource, self.assigned_by(operator)))

    def _pass(self, source: Subgraph, given: list[int], target: Subgraph, taken: list[int]) -> None:
        for old, new in zip(given, taken, strict=False):  # the reader checks the counts
            if (name := self.name_at(source, old)) and not source.tensors[old].is_variable:
                self._bind(target, new, name)

    def _bind(self, source: Subgraph, tensor: int, name: str) -> None:
        if (other := self._names.setdefault((source.number, tensor), name)) != name:
            raise UnsupportedError(
                f"handle {source.tensors[tensor].name!r} refers to both {other!r} and {name!r}: "
                "each handle must refer to one variable"
            )

    def _new_name(self, wanted: str) -> str:
        """One that no input, output, other variable or tensor of the main subgraph has."""
        names = itertools.chain([wanted], (f"{wanted}:{n}" for n in itertools.count(1)))
        name = next(each for each in names if each not in self._taken)
        self._taken.add(name)
        return name
