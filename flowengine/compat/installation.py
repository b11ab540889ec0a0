"""`install`, which puts flowengine in the place of the package onnxruntime, in this process."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

from flowengine.compat.modules import MODULES, PACKAGE, VERSION
from flowengine.ops.errors import FlowError

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder


def install() -> None:
    """Makes `import onnxruntime`, its submodules and its package metadata resolve to flowengine.

    It changes no file, and hides an onnxruntime that is installed. Calling it again does nothing.
    It must come before the real one is imported, since libraries would go on using that.
    """
    imported = sys.modules.get(PACKAGE)
    if imported is None or imported.__name__ == __package__:  # or put there by hand
        sys.modules.pop(PACKAGE, None)
    elif not isinstance(getattr(imported, "__loader__", None), _Finder):
        raise FlowError(
            f"{PACKAGE} has been imported already: call flowengine.compat.install() first, before "
            "importing any library that uses it"
        )
    others = [finder for finder in sys.meta_path if not isinstance(finder, _Finder)]
    sys.meta_path[:] = [_Finder(), *others]


class _Finder:
    """Finds and fills the modules in `MODULES`, and answers `importlib.metadata` for them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in MODULES)
        return ModuleSpec(name, self, origin="flowengine", is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's ordinary kind of module will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(MODULES[module.__name__]())
        if module.__name__ == PACKAGE:  # programs reach these as attributes, with no import
            for name in MODULES:
                if name.startswith(f"{PACKAGE}.capi"):
                    importlib.import_module(name)

    def find_distributions(
        self, context: "DistributionFinder.Context | None" = None
    ) -> Iterator["Distribution"]:
        """A search of particular folders does not find it, since it lies in none."""
        name = context.name if context else None
        if (name or PACKAGE).lower() == PACKAGE and (context is None or context.path == sys.path):
            from flowengine.compat.distribution import StandIn  # importlib.metadata is slow to load

            yield StandIn(PACKAGE, VERSION)
