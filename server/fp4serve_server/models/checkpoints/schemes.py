"""Checking tensors that look like NVFP4 against the recipe that the config says made them."""

import re
from collections.abc import Iterator

from fp4serve_kernels.runtime import BLOCK
from fp4serve_server.models.checkpoints.config import ModelConfig, Section, section
from fp4serve_server.models.checkpoints.errors import CheckpointError
from fp4serve_server.models.checkpoints.targets import Modules, covered_layers

_WEIGHT_ONLY = "W4A16_NVFP4"
_ALGORITHMS = ("NVFP4", _WEIGHT_ONLY, "MIXED_PRECISION")
_NAMES_ALGORITHM = {"quant_algo", "moe_quant_algo"}
_OTHER_METHODS = re.compile(r"mxfp4|awq|gptq", re.IGNORECASE)
_ONLY_PLAIN = f"fp4serve serves only plain NVFP4, with block size {BLOCK}, as W4A4 or W4A16"


def check_no_rotations(config: ModelConfig) -> None:
    for file, described in config.quantization:
        if described.get("transform_config"):
            raise CheckpointError(
                f"{file} has a transform_config: the weights expect rotations of their inputs, "
                "which fp4serve does not apply. Export the model without transforms"
            )


class Schemes:
    """A config can list every module of every layer, so its lists are gone through only once."""

    def __init__(self, config: ModelConfig, modules: Modules) -> None:
        self._modules = modules
        self._recipes = [
            (file, described, _groups(described, modules, file))
            for file, described in config.quantization
        ]

    def check(self, layer: str) -> bool:
        """Whether the layer is called weight-only."""
        weight_only = []
        for file, described, groups in self._recipes:
            table = section(described, "quantized_layers", file)
            own = [section(table, name, file) for name in self._modules[layer] if name in table]
            if own or described.keys() & _NAMES_ALGORITHM:
                weight_only += [_check_modelopt(entry, file) for entry in own or [described]]
            else:
                _check_method(described, file)
                weight_only += [_check_group(group, file) for group in groups[layer]]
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


def _groups(described: Section, modules: Modules, file: str) -> dict[str, list[Section]]:
    """compressed-tensors' 4-bit groups that name each layer, or else those for every Linear."""
    if not modules or described.keys() & _NAMES_ALGORITHM:
        return {}
    listed = section(described, "config_groups", file)
    groups = [section(listed, name, file) for name in listed]
    # The others are meant for other modules, however much their patterns cover.
    groups = [group for group in groups if section(group, "weights", file).get("num_bits") == 4]
    targets = dict.fromkeys(target for group in groups for target in _targets(group))
    covered = covered_layers(targets, modules, file)
    named: dict[str, list[Section]] = {}
    for group in groups:
        for layer in {layer for target in _targets(group) for layer in covered.get(target, ())}:
            named.setdefault(layer, []).append(group)
    general = [group for group in groups if "Linear" in _targets(group)]
    return {layer: named.get(layer, general) for layer in modules}


def _targets(group: Section) -> Iterator[str]:
    targets = group.get("targets")
    return map(str, targets if isinstance(targets, list) else [targets])


def _check_group(group: Section, file: str) -> bool:
    weights, inputs = (section(group, key, file) for key in ("weights", "input_activations"))
    for described in (group, weights, inputs):
        _check_method(described, file)
    if (bits := inputs.get("num_bits", 4)) != 4:
        raise CheckpointError(f"{file} has input_activations for W4A{bits}: {_ONLY_PLAIN}")
    return not inputs
