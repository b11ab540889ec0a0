"""The kernels of the cpu and opencl devices, written once in a small language with two printers."""
