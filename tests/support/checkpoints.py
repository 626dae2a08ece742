"""The producers' checkpoints, altered copies, and a reading of them that is not the loader's."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp4serve_kernels import MoELayer, NVFP4Tensor, moe, prepare
from fp4serve_proto.checkpoints.reader.errors import CheckpointError
from fp4serve_proto.checkpoints.reader.loader import check_values, read_layer
from fp4serve_proto.checkpoints.reader.options import LoadOptions
from fp4serve_proto.checkpoints.reader.plan import make_plan
from tests.support.layers import identity
from tests.support.reference import values

DATA = Path(__file__).parents[1] / "data"
INDEX = "model.safetensors.index.json"
ROLES = ("gate", "up", "down")
FIRST, SECOND = "model.layers.0.mlp.experts", "model.layers.1.mlp.experts"

# These are each checkpoint's layers, their number of experts, and what they compute.
PRODUCED = {
    "ct_dsv3_w4a4": ([SECOND], 8, {}),
    "ct_qwen3_w4a4": ([FIRST], 4, {}),
    "mo_gptoss_w4a4": ([FIRST, SECOND], 4, {"activation": "swiglu_oai"}),
    "mo_llama4_w4a4": (
        ["model.layers.0.feed_forward.experts"],
        4,
        {"router_weight_on_input": True},
    ),
    "mo_nemotronh_w4a4": (["backbone.layers.1.mixer.experts"], 4, {"activation": "relu2"}),
    "mo_qwen3_w4a16_odd": ([FIRST, SECOND], 6, {}),
    "mo_qwen3_w4a4": ([FIRST], 4, {}),
}

_MODELOPT = ("weight", "weight_scale", "weight_scale_2", "input_scale")
_COMPRESSED = ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale")


class Checkpoint:
    """A checkpoint in memory, which a test can alter and save."""

    def __init__(self, tensors, config=None, quant_config=None):
        self.tensors, self.quant_config = tensors, quant_config
        self.config = {"model_type": "qwen3_moe"} if config is None else config

    @classmethod
    def copy_of(cls, name):
        paths = (DATA / name / file for file in ("config.json", "hf_quant_config.json"))
        configs = [json.loads(path.read_text()) for path in paths if path.exists()]
        return cls(load_file(DATA / name / "model.safetensors"), *configs)

    def drop(self, fragment):
        assert any(fragment in name for name in self.tensors)
        self.tensors = {name: t for name, t in self.tensors.items() if fragment not in name}

    def rename(self, old, new):
        assert any(old in name for name in self.tensors)
        self.tensors = {name.replace(old, new): t for name, t in self.tensors.items()}

    def relabel(self, **changes):
        """Apply the changes to both of ModelOpt's configs."""
        self.config["quantization_config"] |= changes
        self.quant_config["quantization"] |= changes

    def save(self, folder, shard_of=None):
        """Given a function from a tensor's name to its file, write an index too."""
        folder.mkdir(parents=True, exist_ok=True)
        files = {name: shard_of(name) if shard_of else "model.safetensors" for name in self.tensors}
        for file in set(files.values()):
            held = {n: t.contiguous().clone() for n, t in self.tensors.items() if files[n] == file}
            save_file(held, folder / file)
        index = shard_of and {"weight_map": files}
        texts = {"config.json": self.config, "hf_quant_config.json": self.quant_config}
        for file, content in (texts | {INDEX: index}).items():
            if content:
                (folder / file).write_text(json.dumps(content))
        return folder


def by_layer(name):
    """Choose among three files: layer 0, layer 1, and the rest."""
    number = 1 if ".layers.0." in name else 2 if ".layers.1." in name else 3
    return f"model-0000{number}-of-00003.safetensors"


def per_expert(prefix, suffixes=_MODELOPT, **projections):
    """Split each role's NVFP4 [E, N, K] by expert. Global scales are written as given."""
    return {
        f"{prefix}.{expert}.{role}_proj.{suffix}": tensor
        for role, w in projections.items()
        for expert in range(w.shape[0])
        for suffix, tensor in zip(
            suffixes,
            (w.data[expert], w.scales[expert], torch.tensor(w[expert].global_scale)),
            strict=False,
        )
    }


def identity_expert(compressed=False, **projections):
    suffixes = _COMPRESSED if compressed else _MODELOPT
    return Checkpoint(per_expert(FIRST, suffixes, **dict.fromkeys(ROLES, identity()) | projections))


def exact_weights(*shape):
    """Return values that NVFP4 holds exactly, whichever way they are cut into blocks."""
    return torch.randint(-1, 2, shape).float() * 21 / 64


def plan_of(model, **options):
    plan = make_plan(str(model), LoadOptions(**options))
    assert not plan.faults
    return plan


def load(model, **options):
    return {layer.name: read_layer(layer) for layer in plan_of(model, **options).layers}


def run(layer, x, ids, weights, activations="auto"):
    prepared = prepare(layer, "cpu", activations=activations)
    return moe(prepared, x, ids, weights, out_dtype=torch.float32)


def dense(w):
    return torch.stack([values(w[expert]) for expert in range(w.shape[0])])


def same_weights(one, other):
    pairs = [(getattr(one, role), getattr(other, role)) for role in ROLES]
    return all(a is b is None or torch.equal(dense(a), dense(b)) for a, b in pairs)


def refusal(model, **options):
    """Return every fault as one text. Loading and inspecting have to find the same ones."""
    found = []
    for read in (read_layer, check_values):
        plan = make_plan(str(model), LoadOptions(**options))
        for layer in plan.layers:
            with plan.faults.collect():
                read(layer)
        with pytest.raises(CheckpointError):
            plan.faults.raise_any("it")
        found.append("\n".join(plan.faults))
    assert found[0] == found[1]
    return found[0]


def distance(got, right):
    """Return the relative L2 error."""
    return float((got.double() - right).norm() / right.double().norm())


def tokens_for(layer, count=64):
    """Return tokens of about the magnitude that the layer was calibrated for."""
    largest = 4 if layer.input_scale is None else 2688 * float(layer.input_scale.max())
    return (torch.randn(count, layer.up.shape[-1]) * largest / 4).bfloat16()


def expected_layers(name):
    """Read the layers with code that the loader does not share."""
    tensors = Checkpoint.copy_of(name).tensors
    prefixes, experts, rules = PRODUCED[name]
    read = _fused if f"{prefixes[0]}.down_proj" in tensors else _separate
    return {p: MoELayer(**read(name, tensors, p, experts), **rules) for p in prefixes}


def _separate(name, tensors, prefix, experts):
    suffixes, power = (_COMPRESSED, -1) if name.startswith("ct_") else (_MODELOPT, 1)

    def stack(role, suffix):
        names = [f"{prefix}.{expert}.{role}_proj.{suffix}" for expert in range(experts)]
        return torch.stack([tensors[each] for each in names]) if names[0] in tensors else None

    parts = {}
    for role in ROLES:
        codes, scales, global_scales, input_scales = (stack(role, each) for each in suffixes)
        if codes is not None:
            parts[role] = NVFP4Tensor(codes, scales, global_scales**power)
        if input_scales is not None:  # The producers give gate and up the same scale.
            parts["down_input_scale" if role == "down" else "input_scale"] = input_scales**power
    return parts


def _fused(name, tensors, prefix, experts):
    inner = tensors[f"{prefix}.gate_up_proj"].shape[2] // 2
    halves = [slice(inner), slice(inner, None)]
    if name == "mo_gptoss_w4a4":
        halves = [slice(0, None, 2), slice(1, None, 2)]
    parts = {}
    for role, rows in zip(ROLES, [*halves, slice(None)], strict=True):
        stem = f"{prefix}.{'down' if role == 'down' else 'gate_up'}_proj"
        codes, scales = (tensors[stem + suffix].mT[:, rows] for suffix in ("", "_weight_scale"))
        parts[role] = NVFP4Tensor(codes, scales, tensors[f"{stem}_weight_scale_2"])
        parts["down_input_scale" if role == "down" else "input_scale"] = tensors[
            f"{stem}_input_scale"
        ]
        if (bias := tensors.get(f"{stem}_bias")) is not None:
            parts[f"{role}_bias"] = bias[:, rows]
    return parts
