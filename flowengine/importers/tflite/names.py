"""The names by which a loaded TFLite model knows tensors that its file knows by number."""

from collections import Counter
from collections.abc import Sequence

_RESOURCE = "<resource variable "


def tensor_name(written: str, number: int) -> str:
    return written or f"tensor{number}"


def end_names(names: Sequence[str]) -> list[str]:
    """For a subgraph's inputs, or its outputs. A repeated name gets its position."""
    firsts: dict[str, int] = {}
    return [
        name if firsts.setdefault(name, n) == n else f"{name}:{n}" for n, name in enumerate(names)
    ]


def distinct_names(names: Sequence[str]) -> list[str]:
    """For all of a subgraph's tensors. Those that share a name get their numbers."""
    counts = Counter(names)
    return [f"{name} (tensor {n})" if counts[name] > 1 else name for n, name in enumerate(names)]


def updated_name(number: int) -> str:
    """For the value that a run leaves in a variable tensor that is one of the model's inputs."""
    return f"<tensor {number} after the run>"


def resource_key(container: bytes, name: bytes) -> str:
    """Unlike a resource variable's name, this is the same in all of a file's signatures.

    A load whose `shapes` have this key carries the variable in that shape, even if only another
    signature assigns it. The key of a variable that the signature does not use has no effect.
    """
    return f"{_RESOURCE}{container!r} {name!r}>"


def is_resource_key(name: object) -> bool:
    return isinstance(name, str) and name.startswith(_RESOURCE)
