"""Ten times the checkpoint costs about ten times the work and the memory, valid or not."""

import json
from functools import partial

import pytest
import torch

from fp4serve_kernels._moe.layer import check_layer
from fp4serve_proto.checkpoints.reader.loader import check_values, read_layer
from fp4serve_proto.checkpoints.reader.options import LoadOptions
from fp4serve_proto.checkpoints.reader.plan import make_plan
from fp4serve_server.models.checkpoints import report
from tests.checkpoints.meters import cpu_seconds, python_bytes, tensor_bytes
from tests.support.checkpoints import INDEX, ROLES, Checkpoint

SMALL = {"layers": 2, "experts": 4, "inner": 64}
HIDDEN = 256

# Each meter has a number of runs, and the growth that it allows. Quadratic growth would be 100.
METERS = {cpu_seconds: (3, 30), python_bytes: (2, 11), tensor_bytes: (1, 11)}


def check_growth(meter, small, large):
    runs, allowed = METERS[meter]
    pairs = [(meter(small), meter(large)) for _ in range(runs)]  # They alternate, to share noise.
    before, after = map(min, zip(*pairs, strict=True))
    print(f"{meter.__name__}: {before:.4g} to {after:.4g}, {after / before:.1f} times")
    assert after < allowed * before


def modules(layers, experts):
    return [
        f"model.layers.{layer}.mlp.experts.{expert}.{role}_proj"
        for layer in range(layers)
        for expert in range(experts)
        for role in ROLES
    ]


def config_that_lists(targets):
    group = {"targets": targets, "weights": {"num_bits": 4}, "input_activations": {"num_bits": 4}}
    return {"model_type": "qwen3_moe", "quantization_config": {"config_groups": {"all": group}}}


def sound(folder, layers, experts, inner):
    """Write a valid checkpoint, with a file for each layer."""
    tensors, names = {}, modules(layers, experts)
    for name in names:
        n, k = (HIDDEN, inner) if "down" in name else (inner, HIDDEN)
        tensors[f"{name}.weight_packed"] = torch.ones(n, k // 2, dtype=torch.uint8)
        tensors[f"{name}.weight_scale"] = torch.ones(n, k // 16).to(torch.float8_e4m3fn)
        for scale in ("weight_global_scale", "input_global_scale"):
            tensors[f"{name}.{scale}"] = torch.ones(1)
    checkpoint = Checkpoint(tensors, config_that_lists(names))
    return checkpoint.save(folder, lambda name: f"{name.split('.')[2]}.safetensors")


def read(folder):
    plan = make_plan(str(folder), LoadOptions())
    assert not plan.faults
    assert len(list(report.served(plan))) == 1
    for layer in plan.layers:
        check_values(layer)
        check_layer(read_layer(layer))


@pytest.mark.parametrize("grown", SMALL)
def test_the_cost_of_reading_grows_in_proportion(tmp_path, grown):
    small = partial(read, sound(tmp_path / "small", **SMALL))
    large = partial(read, sound(tmp_path / "large", **SMALL | {grown: 10 * SMALL[grown]}))
    small()  # This loads the code that it runs.
    for meter in METERS:
        check_growth(meter, small, large)


def hollow(folder, layers, experts):
    """The index lists an input scale for every module, and the shard holds one expert's weights.

    So nearly every module has a fault of its own, and none has to be written.
    """
    names, codes = modules(layers, experts), torch.ones(16, 8, dtype=torch.uint8)
    weights = {f"{name}.weight_packed": codes for name in modules(1, 1)}
    Checkpoint(weights, config_that_lists(names)).save(folder)
    listed = [*weights, *(f"{name}.input_global_scale" for name in names)]
    index = {"weight_map": dict.fromkeys(listed, "model.safetensors")}
    (folder / INDEX).write_text(json.dumps(index))
    return folder


def refuse(folder, layers):
    plan = make_plan(str(folder), LoadOptions(experts=range(1)))
    assert plan.faults[-1].startswith(f"model.layers.{layers - 1}.mlp.experts has")


@pytest.mark.parametrize("grown", ["layers", "experts"])
def test_the_time_to_refuse_grows_in_proportion(tmp_path, grown):
    """A linear search shows in the time only when there are many names."""

    def refusing(count):
        sizes = {"layers": 1, "experts": 1, grown: count}
        return partial(refuse, hollow(tmp_path / str(count), **sizes), sizes["layers"])

    check_growth(cpu_seconds, refusing(1000), refusing(10_000))
