"""The operands of a GEMM, and the checks that they must pass."""
