"""The checkpoints that ModelOpt and llm-compressor wrote, against what their makers compute."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import DATA, PRODUCED, ROLES, distance, load, run

TRUTH = json.loads((DATA / "truth.json").read_text())


def as_the_producer_names_them(name, prefix, layer, device):
    matrices = {r: w.to(device).dequantize().cpu() for r in ROLES if (w := getattr(layer, r))}
    if f"{prefix}.down_proj" not in TRUTH[name]["sha256"]:
        return {
            f"{prefix}.{expert}.{role}_proj.weight": matrix
            for role, stack in matrices.items()
            for expert, matrix in enumerate(stack)
        }
    along = 2 if name == "mo_gptoss_w4a4" else 1
    fused = torch.stack([matrices["gate"], matrices["up"]], along).flatten(1, 2)
    return {f"{prefix}.gate_up_proj": fused, f"{prefix}.down_proj": matrices["down"]}


@pytest.mark.parametrize("name", PRODUCED)
def test_every_tensor_dequantises_bit_for_bit(name, device):
    digests = {}
    for prefix, layer in load(DATA / name).items():
        for key, matrix in as_the_producer_names_them(name, prefix, layer, device).items():
            matrix = matrix.to(getattr(torch, TRUTH[name]["dtype"]))
            if name.startswith("mo_"):
                matrix = matrix + 0  # ModelOpt reads the code for -0 as +0.
            digests[key] = hashlib.sha256(matrix.view(torch.uint8).numpy().tobytes()).hexdigest()
    assert digests == TRUTH[name]["sha256"]


@pytest.mark.parametrize("name", ["ct_dsv3_w4a4", "ct_qwen3_w4a4"])
def test_outputs_match_the_producers_own(name):
    """It simulates FP4 activations in bfloat16, and so picks another scale for some blocks."""
    recorded = load_file(DATA / f"{name}.io.safetensors")
    ((prefix, layer),) = load(DATA / name).items()
    *inputs, y = (recorded[f"io.{prefix}.{key}"] for key in ("x", "topk_ids", "topk_weights", "y"))
    assert distance(run(layer, *inputs, "fp4"), y) < 0.068
    assert distance(run(layer, *inputs, "16bit"), y) > 0.068
