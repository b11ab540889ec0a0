"""The base of every flowengine error, and the errors about models and their inputs."""


class FlowError(Exception):
    """Base class of the errors that flowengine raises."""


class ModelError(FlowError):
    """A file or graph is not a valid model."""


class UnsupportedError(FlowError):
    """A model or option is valid, but flowengine cannot run it."""


class InputError(FlowError, ValueError):
    """An input or argument does not fit the model or the engine."""


def missing_extra(purpose: str, extra: str) -> UnsupportedError:
    return UnsupportedError(
        f"{purpose} needs flowengine's {extra!r} extra: pip install 'path/to/flowengine[{extra}]'"
    )
