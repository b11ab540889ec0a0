"""LiteRT's Python interface: `from flowengine.compat.litert import Interpreter`."""

from flowengine.compat.litert.interpreter import (
    Interpreter,
    OpResolverType,
    SignatureRunner,
    load_delegate,
)

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
