"""How a compiled model lies in an entry. It is plain data, and reading it runs none of it.

An entry has two lines of JSON, and then *blobs*, which are arrays' bytes. The first line is a label
for people. The second lists the model's objects, each of which has a number. They are, in order:

- *Atoms:* None, numbers and strings, written as they are.
- *Live objects*, such as devices. They belong to the engine, and only their place is written.
- *Holders:* lists, dicts, sets, and instances that compare by identity. They may form cycles, so
  they are made empty, and are filled last.
- *Values:* all that never changes, such as tuples and frozen dataclasses. Each comes after its
  parts, and equal ones are stored once.

Objects of one type and length form a *group*, which is made in one step. The numbers of all the
groups' parts are in the first blob. Spaces end the second line, so that the next blob starts on a
page, and large weights do too. Only flowengine's own classes and functions can be named.
"""

import importlib
import operator
from typing import Any, Literal, NamedTuple

Form = Literal[
    "instance", "tuple", "list", "dict", "set", "frozenset", "range", "slice", "partial",
    "name", "enum", "dtype", "array", "texts", "floats", "scalar", "bytes",
]  # fmt: skip

# The size tables call these.
_BORROWED = min, max, operator.add, operator.mul, operator.eq, operator.ge, tuple
_BY_NAME = {(each.__module__, each.__qualname__): each for each in _BORROWED}


class Group(NamedTuple):
    """Objects that are made alike, each from `width` parts."""

    form: Form
    owner: tuple[str, str] | None  # the module and name of their class, if it is flowengine's
    fields: tuple[str, ...]  # of instances
    width: int


def named(module: str, name: str) -> Any:
    """A class or a function. Raises LookupError unless it is one that an entry may name."""
    if not module.startswith("flowengine."):
        return _BY_NAME[module, name]
    found = vars(importlib.import_module(module))[name]
    if found.__module__ != module:
        raise LookupError(f"{module} only imports {name}")
    return found
