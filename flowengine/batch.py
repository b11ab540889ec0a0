"""A model as a function on batches of rows, for Ray Data's `map_batches` and its like."""

import inspect
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from operator import length_hint
from typing import Any

import numpy as np

from flowengine.devices import host
from flowengine.engine import Engine, Model
from flowengine.inputs import listed
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, TensorType
from flowengine.ops.value_types import Tensorlike, ValueType, is_numeric

_ENGINE_OPTIONS = list(inspect.signature(Engine).parameters)
_LOAD_OPTIONS = list(inspect.signature(Engine.load).parameters)[2:]


class BatchPredictor:
    """A picklable function that runs a model on a batch, given as a dict of columns.

    It replaces the columns that are the model's inputs by its outputs, and keeps the others.

    It takes the options of `Engine` and of `Engine.load`. Each process opens its own engine, on
    first use. `threads` defaults to OMP_NUM_THREADS, which Ray sets to a worker's share of cores.
    """

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        known = _ENGINE_OPTIONS + _LOAD_OPTIONS
        if unknown := [name for name in options if name not in known]:
            raise InputError(f"there is no option {listed(unknown)}: they are {listed(known)}")
        self._path, self._options = path, options
        self._opened: dict[int, tuple[Engine, Model]] = {}  # by process, which a fork changes
        self._lock = threading.Lock()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        model = self._model()
        if missing := [name for name in model.inputs if name not in batch]:
            raise InputError(f"the batch has no column {listed(missing)}: it has {listed(batch)}")
        for name, kind in model.inputs.items():
            if not isinstance(kind, Tensorlike):
                raise InputError(f"input {name!r} is a {kind}, which no column can give")
        given = [*model.inputs, *(name for name in model.optional_inputs if name in batch)]
        kept = {name: batch[name] for name in batch if name not in given}
        if taken := [name for name in model.outputs if name in kept]:
            raise InputError(f"column {listed(taken)} would be overwritten by an output: rename it")
        outputs = _predict(model, {name: _column(batch[name]) for name in given})
        for name, column in kept.items():
            for output, array in outputs.items():
                if array.shape[:1] != (length_hint(column),):
                    raise InputError(f"output {output!r} has no row for each row of {name!r}")
        return kept | outputs

    def close(self) -> None:
        """Closes this process's engine. Another call would open a new one."""
        with self._lock:
            if opened := self._opened.pop(host.process_id(), None):
                opened[0].close()

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self._path, **self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        BatchPredictor.__init__(self, **state)

    def __repr__(self) -> str:
        return f"BatchPredictor({self._path!r})"

    def _model(self) -> Model:
        with self._lock:
            if host.process_id() not in self._opened:
                options = self._options | {"threads": self._threads()}
                engine = Engine(**{n: x for n, x in options.items() if n in _ENGINE_OPTIONS})
                loading = {n: x for n, x in options.items() if n in _LOAD_OPTIONS}
                loading.setdefault("carry", {})  # each batch stands alone
                self._opened[host.process_id()] = engine, engine.load(self._path, **loading)
            return self._opened[host.process_id()][1]

    def _threads(self) -> Any:
        given, share = self._options.get("threads"), os.environ.get("OMP_NUM_THREADS", "")
        return int(share) or None if given is None and share.isdecimal() else given


def _column(given: Any) -> Any:
    """Lists stay lists, so that their numbers take the input's dtype."""
    if not isinstance(given, list | tuple):
        return np.asarray(given)
    return np.fromiter(given, object) if len(set(map(np.shape, given))) > 1 else given


def _predict(model: Model, columns: dict[str, Any]) -> dict[str, Array]:
    """Runs the model on the columns: in pieces, if its batch size is fixed or rows are ragged."""
    firsts = {tensor.shape[0] if tensor.shape else None for tensor in model.inputs.values()}
    fixed = firsts.pop() if len(firsts) == 1 else None
    texts = [name for name, kind in model.inputs.items() if not is_numeric(kind)]
    numbers = (column for name, column in columns.items() if name not in texts)
    is_ragged = any(getattr(column, "dtype", None) == np.object_ for column in numbers)
    step = fixed if isinstance(fixed, int) else int(is_ragged)
    counts = {length_hint(column) for column in columns.values()}
    if not step or (counts == {step} and not is_ragged):
        return _as_columns(model.run(columns))
    if len(counts) != 1:
        raise InputError(f"the columns {listed(columns)} must have equally many rows")
    count = counts.pop()
    results = [_as_columns(outputs) for _, outputs in model.stream(_pieces(columns, count, step))]
    if not results:
        return {name: _empty_column(kind) for name, kind in model.outputs.items()}
    return {name: _joined(name, [r[name] for r in results], step)[:count] for name in model.outputs}


def _as_columns(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """A list, such as ZipMap's dicts, becomes a column of objects."""
    return {
        name: np.fromiter(y, object) if isinstance(y, list) else np.asarray(y)
        for name, y in outputs.items()
    }


def _empty_column(kind: ValueType) -> Array:
    if not isinstance(kind, TensorType):
        return np.empty(0, object)
    return np.empty([0, *(n if isinstance(n, int) else 0 for n in kind.shape[1:])], kind.dtype)


def _pieces(columns: Mapping[str, Any], count: int, step: int) -> Iterator[dict[str, Any]]:
    """The last piece is filled up with its last row."""
    for start in range(0, count, step):
        places = [min(place, count - 1) for place in range(start, start + step)]
        yield {name: _rows(name, column, places) for name, column in columns.items()}


def _rows(name: str, column: Any, places: Sequence[int]) -> Any:
    rows = [column[place] for place in places]
    if not isinstance(rows[0], np.ndarray | np.generic):
        return rows  # Python's numbers take the input's dtype
    if len({np.shape(row) for row in rows}) > 1:
        raise InputError(f"the model takes {len(rows)} rows at once, so {name!r} needs one shape")
    return np.stack(rows)


def _joined(name: str, pieces: Sequence[Array], step: int) -> Array:
    if any(piece.shape[:1] != (step,) for piece in pieces):
        raise InputError(f"output {name!r} has no row for each row of the batch")
    if len({piece.shape for piece in pieces}) == 1:
        return np.concatenate(pieces)
    return np.fromiter((row for piece in pieces for row in piece), object)
