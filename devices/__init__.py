"""How to compute: the Device interface, and the reference, cpu and opencl devices."""
