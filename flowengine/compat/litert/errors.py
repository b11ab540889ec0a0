"""Makes flowengine's errors belong also to the classes that LiteRT raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from flowengine.compat.errors import also
from flowengine.ops.errors import FlowError


@contextmanager
def raising(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except FlowError as error:
        if isinstance(error, kind):
            raise
        raise also(error, kind) from None
