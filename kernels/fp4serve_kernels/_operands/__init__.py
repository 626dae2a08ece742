"""What a GEMM is given: checked arguments, weights, and the problems that backends receive."""
