"""The base of every flowengine error, and the errors about models and their inputs."""

from typing import Literal


class FlowError(Exception):
    """Base class of the errors that flowengine raises."""


class ModelError(FlowError):
    """A file or graph is not a valid model.

    `stage` says how far reading it got. ONNX Runtime's interface has an error class for each.
    """

    def __init__(self, *args: object, stage: Literal["file", "format", "graph"] = "graph") -> None:
        super().__init__(*args)
        self.stage = stage


class UnsupportedError(FlowError):
    """A model or option is valid, but flowengine cannot run it."""


class InputError(FlowError, ValueError):
    """An input or argument does not fit the model or the engine."""


class RankChanged(InputError):
    """Data has made some axes 1 that a Squeeze keeps, so the request needs another variant."""

    def __init__(self, node: str, axes: tuple[int, ...]) -> None:
        super().__init__(f"node {node!r} would drop axes {axes}, since data has made them 1")
        self.node, self.axes = node, axes


class CacheNotFull(RankChanged):
    """An attention's cache has padding or spare room, so the request needs another variant too."""

    KEY = "<a cache that is not full>"  # in place of a node's name, since it holds for them all

    def __init__(self) -> None:
        super().__init__(self.KEY, ())
        self.args = ("a cache of keys and values has padding or spare room",)


def missing_extra(purpose: str, extra: str) -> UnsupportedError:
    return UnsupportedError(
        f"{purpose} needs flowengine's {extra!r} extra: pip install 'path/to/flowengine[{extra}]'"
    )
