"""Compiles kernels for an OpenCL device, with a disk cache."""

import hashlib
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyopencl as cl

from flowengine.devices.cache import CodeCache, emitter_version
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.language import Target
from flowengine.devices.opencl.platforms import identify, is_pocl
from flowengine.devices.opencl.printer import PREAMBLE, print_kernel

# NVIDIA's driver writes to the build log for every kernel.
warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)


class Compiler:
    """Prints kernels as OpenCL C and builds them for one device, or loads them from the cache."""

    def __init__(self, context: cl.Context, target: Target, folder: Path) -> None:
        self._context, self._target = context, target
        self._cache = CodeCache(folder)
        [self._device] = context.devices
        # PoCL finishes each kernel at its first launch, and caches that itself, by the source.
        # Asking it for a binary would compile every kernel a second time.
        self._keeps_source = is_pocl(self._device)
        self._options = ["-cl-std=CL1.2", "-w"]
        # Otherwise a division may be off by 2.5 ulp, which can change a quantized result.
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def build(self, signatures: Sequence[Signature]) -> dict[Signature, cl.Kernel]:
        """Builds all the kernels as one program, which is many times faster than one for each."""
        if not signatures:
            return {}
        names = {s: f"{type(s.kernel).__name__}{number}" for number, s in enumerate(signatures)}
        identity = emitter_version("opencl"), identify(self._device), self._target, signatures
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        program = self._cached(key)
        if program is None:
            kernels = (print_kernel(s, self._target, name) for s, name in names.items())
            source = PREAMBLE + "\n\n".join(kernels)
            program = self._from_source(source)
            self._cache.put(key, source.encode() if self._keeps_source else program.binaries[0])
        return {signature: cl.Kernel(program, name) for signature, name in names.items()}

    def _cached(self, key: str) -> Any:
        if entry := self._cache.get(key):
            with suppress(cl.Error):  # a driver may change, and not its version
                if self._keeps_source:
                    return self._from_source(entry.decode())
                return cl.Program(self._context, [self._device], [entry]).build(self._options)
        return None

    def _from_source(self, source: str) -> Any:
        program: Any = cl.Program(self._context, source)
        return program.build(self._options, cache_dir=False)  # pyopencl's own cache is not needed
