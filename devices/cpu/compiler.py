"""Compiles workloads for the cpu device: lowers them, and prints and compiles each kernel."""

from collections.abc import Sequence
from functools import lru_cache, partial

from flowengine.devices.cpu.jit import CpuLibrary, Jit, ObjectFile
from flowengine.devices.cpu.printer import print_kernel
from flowengine.devices.cpu.shared_product import print_shared_product
from flowengine.devices.device import Compilation, Store
from flowengine.devices.kernels import lowering
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.lowered import LoweredModel
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.tiles import core_tiles
from flowengine.ops.graph import Workload

_RECENT_KERNELS = 512  # kept in memory, since the disk cache may be read-only or switched off


class Compiler:
    """Gives each compilation a library of its own, so that closing a model frees its code."""

    def __init__(self, jit: Jit, target: Target) -> None:
        self._jit, self._target = jit, target
        self._object_file = lru_cache(_RECENT_KERNELS)(partial(_object_file, jit, target))

    def refusal(self, workload: Workload) -> str | None:
        return lowering.refusal(workload, self._target)

    def compile(self, workloads: Sequence[Workload], store: Store) -> Compilation:
        model = LoweredModel(workloads, self._target, partial(core_tiles, self._target))
        model.share_products()
        library = CpuLibrary(self._jit, list(map(self._object_file, model.signatures)))
        return model.compilation(library, store)


def _object_file(jit: Jit, target: Target, signature: Signature) -> ObjectFile:
    printer = print_shared_product if signature.is_shared else print_kernel
    return jit.compile(repr((signature, target)), partial(printer, signature, target))
