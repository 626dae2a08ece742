"""_dispatch/selftest/supervisor.py starts this module."""

import sys

from fp4serve_kernels._dispatch.selftest import child
from fp4serve_kernels._moe.selftest.gate_up import kernel_cases
from fp4serve_kernels._moe.selftest.layers import layer_cases

child.main(kernel_cases, layer_cases, *sys.argv[1:])
