"""Compiles kernels for an OpenCL device, with a disk cache."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyopencl as cl

from flowengine.devices.cache import DiskCache, cache_key
from flowengine.devices.device import Library
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.target import Target
from flowengine.devices.opencl.indices import OPEN_TYPE
from flowengine.devices.opencl.platforms import driver_errors, identify, is_pocl, language_options
from flowengine.devices.opencl.printer import PREAMBLE, print_kernel

# NVIDIA's driver writes to the build log for every kernel.
warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)

_SEPARATOR = b"\0"  # between a program's source and its binary


class Compiler:
    """Prints kernels as OpenCL C and builds them for one device, or loads them from the cache."""

    def __init__(self, name: str, context: cl.Context, target: Target, cache: DiskCache) -> None:
        self._name, self._context, self._target, self._cache = name, context, target, cache
        [self._device] = context.devices
        # PoCL finishes each kernel at its first launch, and caches that itself, by the source.
        # Asking it for a binary would compile every kernel a second time.
        self._keeps_source = is_pocl(self._device)
        self._options = [*language_options(self._device, target), "-w"]
        # Otherwise a division may be off by 2.5 ulp, which can change a quantized result.
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def build(self, signatures: Sequence[Signature]) -> "OpenClLibrary":
        """Builds all the kernels as one program, which is many times faster than one for each."""
        names = [f"{type(s.kernel).__name__}{number}" for number, s in enumerate(signatures)]
        if not signatures:
            return OpenClLibrary(self, b"", names)
        key = cache_key(identify(self._device), self._target, signatures)
        if (entry := self._cache.get("opencl", key)) is not None:
            with suppress(DeviceError):  # a driver may change, and not its version
                library = OpenClLibrary(self, entry.tobytes(), names)
                library.kernels = self.load(entry.tobytes(), names)
                return library
        kernels = (print_kernel(s, self._target, n) for s, n in zip(signatures, names, strict=True))
        source = PREAMBLE + "\n\n".join(kernels)
        with driver_errors(self._name):
            program = self._from_source(source)
            binary = b"" if self._keeps_source else bytes(program.binaries[0])
            code = source.encode() + _SEPARATOR + binary
            library = OpenClLibrary(self, code, names)
            library.kernels = [cl.Kernel(program, name) for name in names]
        self._cache.put("opencl", key, code)
        return library

    def load(self, code: bytes, names: Sequence[str]) -> list[cl.Kernel]:
        if not names:
            return []
        source, _, binary = code.partition(_SEPARATOR)
        with driver_errors(self._name):
            if binary:
                program = cl.Program(self._context, [self._device], [binary]).build(self._options)
            else:
                program = self._from_source(source.decode())
            return [cl.Kernel(program, name) for name in names]

    def _from_source(self, source: str) -> Any:
        program: Any = cl.Program(self._context, source.replace(OPEN_TYPE, "int"))
        return program.build(self._options, cache_dir=False)  # pyopencl's own cache is not needed


class OpenClLibrary(Library):
    """One program: its source, and the driver's binary unless that is PoCL."""

    def __init__(self, compiler: Compiler, code: bytes, names: Sequence[str]) -> None:
        self._compiler, self._code, self._names = compiler, code, names
        self.groups: list[int] = []  # the size of each kernel's work groups

    @cached_property
    def wide(self) -> "OpenClLibrary":
        """The same kernels with 64-bit indices. They are built only if a launch needs them."""
        source = self._code.partition(_SEPARATOR)[0].replace(OPEN_TYPE.encode(), b"long")
        return OpenClLibrary(self._compiler, source, self._names)

    def unload(self) -> None:
        super().unload()
        vars(self).pop("wide", None)

    def _load(self) -> list[cl.Kernel]:
        return self._compiler.load(self._code, self._names)
