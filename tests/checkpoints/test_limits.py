"""No file, name or value of a checkpoint can crash the reader, hang it, or use up memory."""

import json
import math
import os
import sys
from pathlib import Path

import pytest

from fp4serve_proto.checkpoints.reader import files
from fp4serve_proto.checkpoints.reader.options import LoadOptions, StatedActivation
from fp4serve_proto.checkpoints.reader.plan import make_plan
from tests.checkpoints.meters import cpu_limit
from tests.support.checkpoints import (
    FIRST,
    INDEX,
    SECOND,
    Checkpoint,
    by_layer,
    load,
    plan_of,
    refusal,
)

MO, CT, ODD = "mo_qwen3_w4a4", "ct_qwen3_w4a4", "mo_qwen3_w4a16_odd"


def write_shard(folder, header, data_bytes=0):
    """The data is a hole in the file, which takes no room."""
    path, text = folder / "model.safetensors", header.encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + data_bytes)


def write_zeros(folder, tensors):
    """`tensors` maps a name under FIRST to a dtype and a shape."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * (4 if dtype == "F32" else 1)
        header[f"{FIRST}.{name}"] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    write_shard(Checkpoint({}).save(folder), json.dumps(header), end)


def test_a_config_that_is_nested_to_any_depth(tmp_path):
    """Just under the limit of recursion, a value can be parsed and then not printed."""
    checkpoint = Checkpoint.copy_of(CT)
    checkpoint.config["quantization_config"]["version"] = "here"
    path = checkpoint.save(tmp_path) / "config.json"
    text = path.read_text()
    for depth in range(63, sys.getrecursionlimit() + 1):
        path.write_text(text.replace('"here"', "[" * depth + "]" * depth))
        assert refusal(tmp_path).startswith(f"{path} is ")
    path.write_text(text.replace('"here"', "[" * 62 + "]" * 62))
    assert load(tmp_path)


def test_a_header_that_is_nested_too_deep(tmp_path):
    write_shard(Checkpoint({}).save(tmp_path), "[" * 100_000)
    assert "model.safetensors has a damaged header" in refusal(tmp_path)


def test_a_dtype_that_safetensors_takes_though_it_is_not_text(tmp_path):
    write_zeros(tmp_path, {"0.up_proj.weight": ({"U8": None}, [16, 8])})
    assert "model.safetensors has a damaged header" in refusal(tmp_path)


@pytest.mark.timeout(20)
@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json", INDEX])
@pytest.mark.parametrize("make", [os.mkfifo, Path.mkdir])
def test_a_json_file_that_is_no_file(tmp_path, file, make):
    (path := Checkpoint.copy_of(MO).save(tmp_path) / file).unlink(missing_ok=True)
    make(path)
    assert f"{path} is not a file" in refusal(tmp_path)


def test_a_json_file_of_a_shards_size_is_not_read(tmp_path):
    os.truncate(Checkpoint.copy_of(MO).save(tmp_path) / "config.json", 600_000_000)
    assert "config.json has 600,000,000 bytes, and the limit is" in refusal(tmp_path)


@pytest.mark.parametrize("shard_of", [None, by_layer])
@pytest.mark.parametrize(
    "name",
    [
        f"model.layers.{'9' * 5000}.mlp.experts.0.up_proj.weight",
        f"{FIRST}.0.up_proj.pre\nquant_scale",
        "model" + ".experts" * 50_000 + ".\n",
        f"model.{'x' * 256}.experts.0.up_proj.weight",
    ],
    ids=["too many digits for int", "hidden from patterns", "slow to match", "too long to serve"],
)
def test_a_name_that_is_too_long_or_not_printable(tmp_path, name, shard_of):
    checkpoint = Checkpoint.copy_of(MO)
    checkpoint.tensors[name] = checkpoint.tensors[f"{FIRST}.0.up_proj.weight"]
    checkpoint.save(tmp_path, shard_of)
    with cpu_limit(5):
        said = refusal(tmp_path)
    assert said.startswith(f"{INDEX if shard_of else 'model.safetensors'} has a tensor 'model.")
    assert said.endswith("a name must be printable, and have at most 256 characters")


def test_a_configs_text_is_told_short_and_escaped(tmp_path):
    checkpoint = Checkpoint.copy_of(MO)
    checkpoint.config["model_type"] = "x" * 100_000
    assert len(refusal(checkpoint.save(tmp_path))) < 2000
    assert len(plan_of(tmp_path, expert_activation=StatedActivation("swiglu")).warnings[0]) < 2000
    checkpoint.relabel(**{"\ud800\x1b[2J\n" * 100_000: "x" * 100_000})
    said = refusal(checkpoint.save(tmp_path))
    assert said.startswith(r"config.json has quantization_config.\ud800\x1b[2J\n")
    assert said.endswith("export the model as plain NVFP4")
    assert len(said) < 2000


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        ("(.*)*!", "it takes too long to match"),
        ("(x?){4000000000}", "it takes too "),  # Either memory or time runs out first.
        ("(?a)(?u)x", "it is no pattern"),
        ("(" * 1000 + ")" * 1000, "it is no pattern"),
    ],
    ids=["time", "memory", "flags", "depth"],
)
def test_a_target_that_cannot_be_matched(tmp_path, pattern, said):
    checkpoint = Checkpoint.copy_of(CT)
    group = checkpoint.config["quantization_config"]["config_groups"]["group_0"]
    group["targets"] = ["re:lm_head", f"re:{pattern}", "re:.*"]
    with cpu_limit(5):
        fault = refusal(checkpoint.save(tmp_path))
    assert fault.startswith(f"config.json has a target '{pattern[:20]}")
    assert said in fault


@pytest.mark.parametrize("target", [f"{SECOND}.3.up_proj", r"re:.*\.1\.mlp$"])
def test_a_target_covers_only_its_own_layer(tmp_path, target):
    checkpoint = Checkpoint.copy_of(CT)
    own = {name: tensor for name, tensor in checkpoint.tensors.items() if FIRST in name}
    checkpoint.tensors |= {name.replace(FIRST, SECOND): tensor for name, tensor in own.items()}
    groups = checkpoint.config["quantization_config"]["config_groups"]
    groups["own"] = {"targets": ["re:lm_head", target], "weights": {"num_bits": 4}}
    layers = plan_of(checkpoint.save(tmp_path)).layers
    assert [layer.activations for layer in layers] == ["fp4", "16bit"]


def test_a_shard_that_is_spelled_in_many_ways_is_opened_once(tmp_path, monkeypatch):
    path = Checkpoint.copy_of(ODD).save(tmp_path, by_layer) / INDEX
    listed = enumerate(json.loads(path.read_text())["weight_map"].items())
    path.write_text(json.dumps({"weight_map": {k: "./" * i + file for i, (k, file) in listed}}))
    opened, read_header = [], files.read_header
    monkeypatch.setattr(files, "read_header", lambda it: opened.append(it.name) or read_header(it))
    assert list(load(tmp_path)) == [FIRST, SECOND]
    assert opened == [by_layer(FIRST), by_layer(SECOND)]


@pytest.mark.parametrize(
    ("experts", "side", "said"),
    [
        (100_001, 16, "has 100001 experts, and the limit is 100000"),
        (1, 1 << 16, "an expert's projection can have at most 2,147,483,647 weights"),
    ],
)
def test_a_layer_that_is_consistent_but_vast(tmp_path, experts, side, said):
    tensors = {}
    for stem, n in (("gate_up_proj", 2 * side), ("down_proj", side)):
        tensors[stem] = "U8", [experts, side // 2, n]
        tensors[f"{stem}_weight_scale"] = "F8_E4M3", [experts, side // 16, n]
        tensors[f"{stem}_weight_scale_2"] = "F32", []
    write_zeros(tmp_path, tensors)
    plan = make_plan(str(tmp_path), LoadOptions(experts=range(1)))
    assert said in "".join(plan.faults)
