"""Checking tensors that look like NVFP4 against the recipe that the config says made them."""

import re
from collections.abc import Iterator, Sequence

from fp4serve_kernels.formats import BLOCK
from fp4serve_server.checkpoints.config import Config, Section, section
from fp4serve_server.checkpoints.errors import CheckpointError

_WEIGHT_ONLY = "W4A16_NVFP4"
_ALGORITHMS = ("NVFP4", _WEIGHT_ONLY, "MIXED_PRECISION")
_OTHER_METHODS = re.compile(r"mxfp4|awq|gptq", re.IGNORECASE)
_ONLY_PLAIN = f"fp4serve serves only plain NVFP4, with block size {BLOCK}, as W4A4 or W4A16"


def check_no_rotations(config: Config) -> None:
    for file, described in config.quantization:
        if described.get("transform_config"):
            raise CheckpointError(
                f"{file} has a transform_config: the weights expect rotations of their inputs, "
                "which fp4serve does not apply. Export the model without transforms"
            )


def check_scheme(config: Config, modules: Sequence[str]) -> bool:
    """Whether a layer is called weight-only. `modules` are the names that it may be listed by."""
    weight_only = []
    for file, described in config.quantization:
        table = section(described, "quantized_layers", file)
        own = [section(table, name, file) for name in modules if name in table]
        if own or described.keys() & {"quant_algo", "moe_quant_algo"}:
            weight_only += [_check_modelopt(entry, file) for entry in own or [described]]
        else:
            _check_method(described, file)
            groups = _groups(described, modules, file)
            weight_only += [_check_group(group, file) for group in groups]
    return any(weight_only)


def _check_modelopt(entry: Section, file: str) -> bool:
    algorithm = str(entry.get("moe_quant_algo") or entry.get("quant_algo") or "NVFP4")
    if algorithm.upper() not in _ALGORITHMS:
        raise CheckpointError(f"{file} has quant_algo {algorithm}: {_ONLY_PLAIN}")
    if algorithm.upper() != "MIXED_PRECISION":
        _check_method(entry, file)
    return algorithm.upper() == _WEIGHT_ONLY


def _check_method(described: Section, file: str) -> None:
    for key in ("quant_method", "format"):
        if _OTHER_METHODS.search(str(described.get(key))):
            raise CheckpointError(f"{file} has {key} {described[key]}: {_ONLY_PLAIN}")
    if (size := described.get("group_size")) not in (None, BLOCK):
        raise CheckpointError(f"{file} has group_size {size}, so block size {size}: {_ONLY_PLAIN}")


def _groups(described: Section, modules: Sequence[str], file: str) -> list[Section]:
    """compressed-tensors' 4-bit groups that name the modules, or else those for every Linear."""
    listed = section(described, "config_groups", file)
    groups = [section(listed, name, file) for name in listed]
    # The others are meant for other modules, however much their patterns cover.
    groups = [group for group in groups if section(group, "weights", file).get("num_bits") == 4]
    try:
        named = [g for g in groups if any(_covers(target, modules) for target in _targets(g))]
    except re.error as error:
        raise CheckpointError(f"{file} has a target {error.pattern!r}: {error}") from None
    except (OverflowError, RecursionError) as error:
        raise CheckpointError(f"{file} has a target that is no pattern: {error}") from None
    return named or [group for group in groups if "Linear" in _targets(group)]


def _targets(group: Section) -> Iterator[str]:
    targets = group.get("targets")
    return map(str, targets if isinstance(targets, list) else [targets])


def _covers(target: str, modules: Sequence[str]) -> bool:
    if target.startswith("re:"):
        return any(map(re.compile(target[3:]).match, modules))
    return target in modules


def _check_group(group: Section, file: str) -> bool:
    weights, inputs = (section(group, key, file) for key in ("weights", "input_activations"))
    for described in (group, weights, inputs):
        _check_method(described, file)
    if (bits := inputs.get("num_bits", 4)) != 4:
        raise CheckpointError(f"{file} has input_activations for W4A{bits}: {_ONLY_PLAIN}")
    return not inputs
