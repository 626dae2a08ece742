"""Checks layers that look like NVFP4 against the config's quantisation schemes."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from fp4serve_kernels.runtime import BLOCK
from fp4serve_server.models.checkpoints import matcher
from fp4serve_server.models.checkpoints.config import ModelConfig, Section, section
from fp4serve_server.models.checkpoints.errors import CheckpointError, as_checkpoint_error
from fp4serve_server.models.checkpoints.index import LayerKeys

Modules = Mapping[str, Sequence[str]]  # It maps a layer to the names that a config may call it.

_WEIGHT_ONLY = "W4A16_NVFP4"
_ALGORITHMS = ("NVFP4", _WEIGHT_ONLY, "MIXED_PRECISION")
_ALGORITHM_KEYS = {"quant_algo", "moe_quant_algo"}
_OTHER_METHODS = re.compile(r"mxfp4|awq|gptq", re.IGNORECASE)
_ONLY_PLAIN = f"fp4serve serves only plain NVFP4, with block size {BLOCK}, as W4A4 or W4A16"


def check_no_rotations(config: ModelConfig) -> None:
    for file, recipe in config.quantization:
        if recipe.get("transform_config"):
            raise CheckpointError(
                f"{file} has a transform_config: the weights expect rotations of their inputs, "
                "which fp4serve does not apply. Export the model without transforms"
            )


class Schemes:
    """A config can list every module of every layer, so its lists are scanned only once."""

    def __init__(self, config: ModelConfig, layers: Sequence[LayerKeys]) -> None:
        modules = {keys.name: [keys.parent, keys.name, *keys.modules_on_disk()] for keys in layers}
        self._modules = modules
        self._recipes = [(file, it, _groups(it, modules, file)) for file, it in config.quantization]

    def check(self, layer: str) -> bool:
        """Refuse an unsupported scheme, and return whether the layer is weight-only."""
        weight_only = []
        for file, recipe, groups in self._recipes:
            table = section(recipe, "quantized_layers", file)
            own = [section(table, name, file) for name in self._modules[layer] if name in table]
            if own or recipe.keys() & _ALGORITHM_KEYS:
                weight_only += [_check_modelopt(entry, file) for entry in own or [recipe]]
            else:
                _check_method(recipe, file)
                weight_only += [_check_group(group, file) for group in groups[layer]]
        return any(weight_only)


def _check_modelopt(entry: Section, file: str) -> bool:
    algorithm = str(entry.get("moe_quant_algo") or entry.get("quant_algo") or "NVFP4")
    if algorithm.upper() not in _ALGORITHMS:
        raise CheckpointError(f"{file} has quant_algo {algorithm}: {_ONLY_PLAIN}")
    if algorithm.upper() != "MIXED_PRECISION":
        _check_method(entry, file)
    return algorithm.upper() == _WEIGHT_ONLY


def _check_method(recipe: Section, file: str) -> None:
    for key in ("quant_method", "format"):
        if _OTHER_METHODS.search(str(recipe.get(key))):
            raise CheckpointError(f"{file} has {key} {recipe[key]}: {_ONLY_PLAIN}")
    size = recipe.get("group_size")
    if size not in (None, BLOCK):
        raise CheckpointError(f"{file} has group_size {size}, so block size {size}: {_ONLY_PLAIN}")


def _groups(recipe: Section, modules: Modules, file: str) -> dict[str, list[Section]]:
    """Map each layer to the compressed-tensors groups that name it, or else those for Linear."""
    if not modules or recipe.keys() & _ALGORITHM_KEYS:
        return {}
    listed = section(recipe, "config_groups", file)
    groups = [section(listed, name, file) for name in listed]
    # A group that is not 4-bit is meant for other modules, whatever its patterns cover.
    groups = [group for group in groups if section(group, "weights", file).get("num_bits") == 4]
    targets = dict.fromkeys(target for group in groups for target in _targets(group))
    covered = {name: [layer] for layer, names in modules.items() for name in names}
    if patterns := [target.removeprefix("re:") for target in targets if target.startswith("re:")]:
        for pattern, layers in zip(patterns, _match(patterns, modules, file), strict=True):
            covered[f"re:{pattern}"] = layers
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
    for recipe in (group, weights, inputs):
        _check_method(recipe, file)
    bits = inputs.get("num_bits", 4)
    if bits != 4:
        raise CheckpointError(f"{file} has input_activations for W4A{bits}: {_ONLY_PLAIN}")
    return not inputs


def _match(patterns: Sequence[str], modules: Modules, file: str) -> list[list[str]]:
    """Match in another process, because `re` has no limit on time or memory."""
    command = [sys.executable, "-I", "-S", matcher.__file__]
    failure = f"cannot match the targets in {file}: "
    with as_checkpoint_error(failure):
        asked = json.dumps([patterns, modules])
        done = subprocess.run(command, input=asked, capture_output=True, text=True)
    *whole_lines, _ = done.stdout.split("\n")  # The last line may be cut off.
    answers = list(map(json.loads, whole_lines))
    if done.returncode == -signal.SIGVTALRM:
        answers.append("it takes too long to match")
    for pattern, answer in zip(patterns, answers, strict=False):
        if isinstance(answer, str):
            raise CheckpointError(f"{file} has a target {pattern!r}, and {answer}")
    if len(answers) < len(patterns):
        raise CheckpointError(f"{failure}Python ended with status {done.returncode}. {done.stderr}")
    return answers[: len(patterns)]
