"""Takes a real checkpoint apart, alters it by Hypothesis's draws, and writes it out."""

import functools
import json
import math
import re
from pathlib import Path

import torch
from hypothesis import strategies as st
from safetensors import deserialize
from safetensors.torch import save

from fp4serve_proto.checkpoints.reader.families import FAMILIES
from tests.support.checkpoints import FIRST, INDEX, PRODUCED, Checkpoint, by_layer

UNQUANTISED, SINGLE, BESIDE = "unquantised", "model.safetensors", "beside.safetensors"
BITS = {"U8": 8, "F8_E4M3": 8, "F8_E8M0": 8, "F4": 4, "BF16": 16, "F16": 16, "F32": 32, "I64": 64}

# These stand for JSON that `json.dumps` cannot write, and for a path that is not known yet.
DEEP, LONG, PARENT = "<deep {}>", "<long number>", "<parent>"

ODD_TEXT = ["", ".", "{}", "\n", "\0", "\ud800", "\x1b[2J", "٣", "-1", "01", "99999", "9" * 30]
ODD_TEXT += ["9" * 5000, "experts." * 20_000 + "\n"]
NAME_PARTS = """0 1 7 experts shared_experts mtp gate w1 up_proj gate_up_proj down_proj_bias weight
    bias weight_packed weight_scale weight_scale_inv input_scale qweight""".split()  # noqa: SIM905
KEYS = """model_type text_config hidden_size moe_latent_size hidden_act mlp_hidden_act swiglu_limit
    swiglu_alpha num_experts n_routed_experts num_local_experts block_configs num_hidden_layers
    quantization_config quant_algo moe_quant_algo quant_method format group_size quantized_layers
    transform_config config_groups targets weights input_activations num_bits
    quantization rotation_config extra_config global_quant_config weight swiglu_beta moe_config
    dtype shape data_offsets __metadata__""".split()  # noqa: SIM905
WORDS = ["silu", "gelu", "relu2", "W4A16_NVFP4", "MIXED_PRECISION", "mxfp4", "Linear", FIRST, *BITS]
TARGETS = ["re:.*experts.*", "re:(", "re:[[a]", "re:(.*)*!", "re:(x?){4000000000}"]
PATHS = [f"../{BESIDE}", f"{PARENT}/{BESIDE}", f"./{by_layer(FIRST)}", "config.json", "x" * 300]
RESHAPES = [
    lambda shape: shape[::-1],
    lambda shape: shape[1:],
    lambda shape: [1, *shape],
    lambda shape: [1] * 5000,
    lambda shape: [1, *shape[1:]],
    lambda shape: [2**62, 0],
    lambda shape: [min(extent, 1) for extent in shape],
    lambda shape: [extent // 2 for extent in shape],
    lambda shape: shape[:-1] + [extent + 1 for extent in shape[-1:]],
]

one = st.sampled_from
texts = st.one_of(one(ODD_TEXT), one(WORDS), one(sorted(FAMILIES)), st.text(max_size=8))
keys = one(KEYS) | texts
numbers = st.integers(-1, 300) | one([2**31, 2**63, 2**64 - 1, 10**400, LONG]) | st.floats()
depths = one([50, 100_000]) | st.integers(900, 2500)  # Python's recursion limit is near.
values = st.recursive(
    st.one_of(st.none(), st.booleans(), numbers, texts, depths.map(DEEP.format)),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=8,
)


@functools.cache
def original(name):
    """Return a checkpoint's JSON files as text, and its tensors as (dtype, shape, bytes)."""
    checkpoint = Checkpoint.copy_of("ct_qwen3_w4a4" if name == UNQUANTISED else name)
    if name == UNQUANTISED:
        checkpoint.drop("_scale")
        checkpoint.rename("weight_packed", "weight")
        for key in [key for key in checkpoint.tensors if FIRST in key]:
            shape = (256, 16) if "down" in key else (16, 256)
            checkpoint.tensors[key] = torch.linspace(-1, 1, 4096).view(shape).bfloat16()
    configs = {"config.json": checkpoint.config, "hf_quant_config.json": checkpoint.quant_config}
    stored = sorted(deserialize(save(checkpoint.tensors)))
    return (
        json.dumps({file: content for file, content in configs.items() if content}),
        {key: (it["dtype"], it["shape"], bytes(it["data"])) for key, it in stored},
    )


def copy_of_one(draw):
    configs, tensors = original(draw(one([*PRODUCED, UNQUANTISED])))
    return json.loads(configs), dict(tensors)


def lay_out(configs, tensors, sharded):
    """Return each file's JSON or safetensors header, and the bytes that follow each header."""
    shard_of = {name: by_layer(name) if sharded else SINGLE for name in tensors}
    documents, bodies = configs | ({INDEX: {"weight_map": shard_of}} if sharded else {}), {}
    for name, (dtype, shape, data) in tensors.items():
        body = bodies.setdefault(shard_of[name], bytearray())
        span = [len(body), len(body) + len(data)]
        entry = {"dtype": dtype, "shape": list(shape), "data_offsets": span}
        documents.setdefault(shard_of[name], {})[name] = entry
        body += data
    return documents, bodies


def encode(documents, bodies):
    files = {}
    for file, document in documents.items():
        text = json.dumps(document).replace(f'"{LONG}"', "9" * 5000)
        text = re.sub(r'"<deep (\d+)>"', lambda it: "[" * int(it[1]) + "]" * int(it[1]), text)
        files[file] = text.encode()
        if file in bodies:
            files[file] = len(text).to_bytes(8, "little") + files[file] + bodies[file]
    return files


def write(files, parent):
    (folder := Path(parent, "model")).mkdir()
    (folder.parent / BESIDE).write_bytes(files.get(by_layer(FIRST), b""))
    for file, held in files.items():
        (folder / file).write_bytes(held.replace(PARENT.encode(), parent.encode()))
    return folder


def places(node):
    """Yield every (container, key) under a JSON value."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def pick(draw, items):
    """Draw an index, because Hypothesis would otherwise hash or label every item."""
    return items[draw(st.integers(0, len(items) - 1))]


def alter_json(draw, document):
    if not (everywhere := list(places(document))):
        return
    heeded = [(node, key) for node, key in everywhere if key in KEYS]
    node, key = pick(draw, heeded if heeded and draw(one([True, True, False])) else everywhere)
    match draw(one(["replace", "replace", "add", "wrap", "remove"])):
        case "add" if isinstance(node, dict):
            node[draw(one(KEYS))] = draw(values)
        case "wrap":
            node[key] = draw(one([[node[key]], {str(node[key]): None}]))
        case "remove":
            del node[key]
        case _ if key == "targets":
            node[key] = draw(st.lists(one(TARGETS) | values, max_size=2))
        case _:
            node[key] = draw(one(PATHS) | values if "." in str(key) else values)


def alter_tensors(draw, tensors):
    """Alter one tensor, or all like it. The file stays valid, so the reader has to go on."""
    heeded = [name for name in tensors if re.search(r"experts|gate\.|router", name)]
    if not heeded:
        return
    parts = pick(draw, heeded).split(".")
    at = draw(st.integers(0, len(parts) - 1))
    alike = draw(one([parts, parts[: at + 1], parts[at:]]))
    chosen = [name for name in heeded if f".{'.'.join(alike)}." in f".{name}."]
    change = draw(one(["rename", "copy", "remove", "retype", "reshape", "fill", "fill"]))
    if change in ("rename", "copy"):
        part = draw(one(NAME_PARTS) | one(ODD_TEXT))
        for name in chosen[: 1 if len(part) > 5000 else None]:
            renamed = ".".join(part if i == at else it for i, it in enumerate(name.split(".")))
            tensors[renamed] = tensors[name] if change == "copy" else tensors.pop(name)
    elif change == "remove":
        for name in chosen:
            del tensors[name]
    elif change == "fill":
        extremes = [0, -1, 1e-45, 2**-117, 2**117, 3.4e38, math.inf, math.nan]
        word = one(extremes).map(lambda value: torch.tensor([float(value)]).numpy().tobytes())
        pattern = draw(word | st.binary(min_size=1, max_size=4))
        for name in chosen:
            tensors[name] = filled(*tensors[name][:2], pattern)
    else:
        dtype = draw(one(sorted(BITS))) if change == "retype" else None
        reshape = draw(one(RESHAPES)) if change == "reshape" else list
        for name in chosen:
            old, shape, data = tensors[name]
            tensors[name] = filled(dtype or old, reshape(shape), data or b"\0")


def filled(dtype, shape, pattern):
    size = min(math.prod(shape) * BITS[dtype] // 8, 1 << 20)
    return dtype, shape, (pattern * (size // len(pattern) + 1))[:size]


def alter_bytes(draw, held):
    header = min(len(held), 8 + int.from_bytes(held[:8], "little"))
    at = draw(st.integers(0, 8) | st.integers(0, header) | st.integers(0, len(held)))
    match draw(one(["flip", "flip", "flip", "overwrite", "insert", "cut", "extend"])):
        case "flip":
            bit = 1 << draw(st.integers(0, 7))
            return held[:at] + bytes(byte ^ bit for byte in held[at : at + 1]) + held[at + 1 :]
        case "overwrite":
            run = draw(one([b"\0", b"\xff", b"[", b"9"])) * draw(one([1, 8, 4096]))
            return (held[:at] + run + held[at + len(run) :])[: len(held)]
        case "insert":
            return held[:at] + draw(st.binary(min_size=1)) + held[at:]
        case "cut":
            return held[:at]
    return held + draw(st.binary(min_size=1))
