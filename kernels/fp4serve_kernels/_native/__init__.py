"""The compiled kernels: finding nvcc, building the library, and calling it."""
