"""The opencl device: kernels printed as OpenCL C 1.2, and run through pyopencl."""

import os

# flowengine has its own cache. pyopencl's would stop the device from opening in a read-only home.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
