"""The opencl device: kernels printed as OpenCL C 1.2, and run through pyopencl."""
