"""Runs a grouped GEMM on a caller's tensors, by the fast path if they allow it."""
