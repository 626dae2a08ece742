"""Checks layers that look like NVFP4 against the config's quantisation schemes."""

import json
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from fp4serve_kernels.runtime import BLOCK
from fp4serve_proto.checkpoints.reader import matcher
from fp4serve_proto.checkpoints.reader.config import ModelConfig
from fp4serve_proto.checkpoints.reader.errors import CheckpointError, as_checkpoint_error
from fp4serve_proto.checkpoints.reader.index import LayerKeys
from fp4serve_proto.checkpoints.recipes import Section

Modules = Mapping[str, Sequence[str]]  # It maps a layer to the names that a config may call it.

_WEIGHT_ONLY = "W4A16_NVFP4"
_ALGORITHMS = ("NVFP4", _WEIGHT_ONLY, "MIXED_PRECISION")
_ALGORITHM_KEYS = ("moe_quant_algo", "quant_algo")  # The first that is set counts.
_ONLY_PLAIN = f"fp4serve serves only plain NVFP4, with block size {BLOCK}, as W4A4 or W4A16"

# A recipe may give other values to other modules, but these are the only ones for the experts.
_OPERAND: Mapping[str, Sequence[object]] = {
    "num_bits": (4,),
    "group_size": (BLOCK,),
    "type": ("float",),
    "symmetric": (True,),
    "strategy": ("tensor_group", "group"),
    "block_structure": (),
    "scale_dtype": ("torch.float8_e4m3fn", "float8_e4m3fn"),
}


class Schemes:
    """A config can list every module of every layer, so its lists are scanned only once.

    `read_recipes` has vouched for each key and for the shape of the whole.
    """

    def __init__(self, config: ModelConfig, layers: Sequence[LayerKeys]) -> None:
        modules = {keys.name: [keys.parent, keys.name, *keys.modules_on_disk()] for keys in layers}
        self._modules = modules
        self._recipes = [(recipe, _groups(recipe, modules)) for recipe in config.recipes]

    def check(self, layer: str) -> bool:
        """Refuse an unsupported scheme, and return whether the layer is weight-only."""
        weight_only = []
        for recipe, groups in self._recipes:
            table = recipe.child("quantized_layers")
            own = [table.child(name) for name in self._modules[layer] if name in table.entries]
            weight_only.append(recipe.get("with_input_scale") is False)
            weight_only += map(_check_algorithm, own or [recipe])
            weight_only += map(_check_group, [] if own else groups[layer])
        return any(weight_only)


def _check_algorithm(entry: Section) -> bool:
    key = next(filter(entry.get, _ALGORITHM_KEYS), None)
    algorithm = str(entry.get(key)).upper() if key else "NVFP4"
    if key and algorithm not in _ALGORITHMS:
        raise CheckpointError(f"{entry.quote(key)}: {_ONLY_PLAIN}")
    if algorithm != "MIXED_PRECISION":
        _check_method(entry)
    return algorithm == _WEIGHT_ONLY


def _check_method(recipe: Section) -> None:
    for key in ("quant_method", "format"):
        if "mxfp4" in str(recipe.get(key)).lower():
            raise CheckpointError(f"{recipe.quote(key)}: {_ONLY_PLAIN}")
    _require(recipe, {"group_size": (BLOCK,)})


def _require(section: Section, allowed: Mapping[str, Sequence[object]]) -> None:
    for key, values in allowed.items():
        if section.get(key) not in (None, *values):
            raise CheckpointError(f"{section.quote(key)}: {_ONLY_PLAIN}")


def _groups(recipe: Section, modules: Modules) -> dict[str, list[Section]]:
    """Map each layer to the compressed-tensors groups that name it, or else the general ones."""
    if not modules:
        return {}
    # A group that is not 4-bit is meant for other modules, whatever its patterns cover.
    listed = recipe.child("config_groups").children()
    groups = [group for group in listed if str(group.child("weights").get("num_bits")) == "4"]
    targets = dict.fromkeys(target for group in groups for target in _targets(group))
    covered = {name: [layer] for layer, names in modules.items() for name in names}
    if patterns := [target.removeprefix("re:") for target in targets if target.startswith("re:")]:
        for pattern, layers in zip(patterns, _match(patterns, modules, recipe.file), strict=True):
            covered[f"re:{pattern}"] = layers
    named: dict[str, list[Section]] = {}
    for group in groups:
        for layer in {layer for target in _targets(group) for layer in covered.get(target, ())}:
            named.setdefault(layer, []).append(group)
    # Targets name the producer's classes and modules, which need not be the names on disk. So a
    # layer that nothing seems to target answers to every group that could have made it.
    general = [group for group in groups if "Linear" in _targets(group)]
    general = general or [it for it in groups if it.child("weights").get("group_size") == BLOCK]
    return {layer: named.get(layer, general) for layer in modules}


def _targets(group: Section) -> Iterator[str]:
    targets = group.get("targets")
    return map(str, targets if isinstance(targets, list) else [targets])


def _check_group(group: Section) -> bool:
    _check_method(group)
    _require(group, {"output_activations": ({},)})
    for operand in ("weights", "input_activations"):
        _require(group.child(operand), _OPERAND)
    return not group.get("input_activations")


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
