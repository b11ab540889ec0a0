"""The kernels of the cpu and opencl devices, written once in a small embedded language.

`language` defines that language, which each device prints in its own form: LLVM IR or OpenCL C.
`kernel` is the interface of a kernel, and `lowering` chooses the kernels for a workload.

Some terms recur. An *item* is one independent piece of a kernel's work, like an OpenCL work-item. A
*group* is a set of items that run together and share local memory. A *span* is the part of a row
that one item covers. The *depth* of a matrix product is the axis that it sums over, and a *tap* is
one position in a convolution's window.
"""
