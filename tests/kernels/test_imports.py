"""The packages must import, and run on a CPU, under a torch whose private symbols have moved."""

import subprocess
import sys

SCRIPT = """
import sys

import torch

del torch._C._dynamo
for name in [name for name in sys.modules if name.startswith("torch._C._dynamo")]:
    sys.modules[name] = None

import fp4serve_client.integrations._open
from fp4serve_kernels import MoELayer, grouped_gemm, moe, prepare, quantize

ones = torch.ones(1, 16).bfloat16()
matrix = quantize(torch.ones(1, 16, 16))
layer = prepare(MoELayer(up=matrix, down=matrix, activation="relu2"), "cpu")
print(moe(layer, ones, torch.zeros(1, 1).int(), ones[:, :1])[0, 0].item())
print(grouped_gemm(ones, quantize(ones), [1]).item())
print("torch._dynamo" in sys.modules)
"""


def test_the_client_and_the_cpu_kernels_need_none_of_dynamo_s_internals():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["4096.0", "16.0", "False"], done.stderr
