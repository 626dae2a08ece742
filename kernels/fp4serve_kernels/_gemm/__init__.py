"""A grouped GEMM on a caller's tensors: by the direct way if it can, and else the general one."""
