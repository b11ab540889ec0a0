"""The cpu device: kernels compiled by LLVM for the host, and run by native threads."""
