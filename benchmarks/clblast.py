"""CLBlast's GEMM, through its C interface. On Debian the package is libclblast1."""

import ctypes
import ctypes.util
from collections.abc import Callable
from typing import Any

import pyopencl as cl
import pyopencl.array

_ROW_MAJOR, _NOT_TRANSPOSED = 101, 111


def is_installed() -> bool:
    return ctypes.util.find_library("clblast") is not None


def gemm(
    queue: cl.CommandQueue, a: Any, b: Any, c: Any, alpha: float, beta: float
) -> tuple[Callable[[], None], Callable[[], Any]]:
    """A function that runs it on arrays already on the device, and one that reads the result.

    CLBlast overwrites C, so only the first run's result is the one that was asked for. Its float16
    form is not used, since that sums in float16 too.
    """
    function = ctypes.CDLL(ctypes.util.find_library("clblast")).CLBlastSgemm
    (m, k), n = a.shape, b.shape[1]
    arrays = [pyopencl.array.to_device(queue, array) for array in (a, b, c)]

    def run() -> None:
        left, right, result = (
            (ctypes.c_void_p(x.data.int_ptr), ctypes.c_size_t(0), ctypes.c_size_t(x.shape[1]))
            for x in arrays
        )
        status = function(
            *(_ROW_MAJOR, _NOT_TRANSPOSED, _NOT_TRANSPOSED, *map(ctypes.c_size_t, (m, n, k))),
            *(ctypes.c_float(alpha), *left, *right, ctypes.c_float(beta), *result),
            *(ctypes.byref(ctypes.c_void_p(queue.int_ptr)), None),
        )
        if status:
            raise SystemExit(f"CLBlast failed with status {status}")
        queue.finish()

    return run, arrays[2].get
