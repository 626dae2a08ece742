"""Describes and checks the operands of a GEMM."""
