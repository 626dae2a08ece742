"""Mistakes that must be refused in the same words, in-process and by a server."""

import math

import torch

from fp4serve_kernels._operands.sample import random_nvfp4


def _with_scale(byte):
    w = random_nvfp4(4, 16, 32)
    w.scales.view(torch.uint8)[2, 3, 1] = byte
    return w


# Changes to a layer with E = 4, H = 32, I = 16 and input scales, and what its refusal says.
BAD_LAYERS = [
    ({"activation": "situ"}, "activation is 'situ', not one of swiglu"),
    ({"activation": "relu2"}, "relu2 takes no gate"),
    ({"gate": None}, "gate is missing, and swiglu needs one"),
    ({"activation": "geglu", "limit": 7}, "geglu takes none"),
    ({"alpha": 2}, "swiglu takes none"),
    ({"limit": 0}, "it must be finite and above 0"),
    ({"limit": math.nan}, "limit is nan"),
    ({"gate": random_nvfp4(3, 16, 32)}, "gate has shape [3, 16, 32]"),
    ({"down": random_nvfp4(4, 16, 32)}, "needs [4, 32, 16]"),
    ({"down": torch.zeros(4, 32, 16)}, "NVFP4"),
    ({"up": _with_scale(0x7F)}, "up: weights.scales[2, 3, 1] is nan"),
    ({"down_bias": torch.zeros(4, 16)}, "down: bias has shape [4, 16], not [4, 32]"),
    ({"gate_bias": torch.full((4, 16), math.inf)}, "gate: bias[0, 0] is inf"),
    ({"down_input_scale": None}, "down_input_scale is missing"),
    ({"down_input_scale": torch.ones(3)}, "down_input_scale has 3 values"),
    ({"input_scale": "1"}, "input_scale must be a number or a float tensor"),
    *(
        ({"down_input_scale": torch.tensor([1, 1, scale, 1.0])}, "--activations 16bit")
        for scale in (math.inf, 0, 1e-42, math.nan, -1, 1e9, 1e-9)
    ),
    ({"input_scale": torch.tensor([1, 1e4, 1, 1])}, "input_scale[1] is about 2**13 times off"),
    ({"limit": 10**400}, "limit"),
    ({"first_expert": -1}, "first_expert is -1"),
    ({"first_expert": 2**31}, "first_expert is 2147483648"),
]

# The same, to a call of it with 3 tokens and k = 2.
BAD_CALLS = [
    ({"x": torch.zeros(3, 32)}, "x must be an NVFP4Tensor, float16 or bfloat16"),
    ({"x": torch.zeros(3, 48).half()}, "x has K = 48, but the weights have K = 32"),
    ({"x": torch.zeros(1, 3, 32).half()}, "x must be [rows, K]"),
    ({"topk_ids": torch.zeros(3, 2)}, "topk_ids must be int32 or int64"),
    ({"topk_ids": torch.zeros(4, 2).long()}, "topk_ids has shape [4, 2], but x has 3 tokens"),
    ({"topk_ids": torch.zeros(3).long()}, "topk_ids has shape [3]"),
    ({"topk_ids": torch.zeros(3, 0).long()}, "k from 1 to 1024"),
    ({"topk_weights": torch.zeros(3, 2).int()}, "topk_weights must be float16"),
    ({"topk_weights": torch.zeros(3, 1)}, "topk_weights has shape [3, 1]"),
    ({"out_dtype": torch.int32}, "out_dtype must be float16"),
    *(
        (
            {"topk_ids": torch.tensor([[0, 1], [2, 3], [-1, bad]])},
            f"topk_ids[2, 1] is {bad}: the layer holds experts 0 to 3",
        )
        for bad in (4, -2, 2**32, 2**32 - 1)
    ),
]
