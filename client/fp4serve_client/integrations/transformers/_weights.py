"""A checkpoint as if it had never been quantised."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4serve_client.integrations.transformers._files import Files
from fp4serve_kernels.runtime import BLOCK, check_block_scales, decode_nvfp4, refuse_any

ATTENTION_SCALE = re.compile(r"\.(q|k|v|kv|prob)_scale$")  # for a quantised cache

_QUANTISED_PART = re.compile(r"weight_(packed|scale.*|global_scale)|qweight|pre_quant_scale")
_INPUT_SCALES = {"input_scale", "input_global_scale"}
_RULE = "of quantised linears only plain NVFP4 can be loaded, so leave the others 16-bit"


class _Producer(NamedTuple):
    codes: str
    global_scale: str
    apply: Callable[[Tensor, Tensor], Tensor]


_PRODUCERS = (
    _Producer("weight", "weight_scale_2", operator.mul),  # ModelOpt
    _Producer("weight_packed", "weight_global_scale", operator.truediv),  # compressed-tensors
)


@dataclass(frozen=True)
class LazyWeight:
    """transformers indexes the tensors that its model has, one at a time, and no others."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def check_scheme(quantization_config: dict[str, Any]) -> None:
    """These change what the weights mean, and may leave no trace beside them."""
    if quantization_config.get("transform_config"):
        raise ValueError(f"the checkpoint has rotations (transform_config): {_RULE}")
    if re.search("AWQ|SVD", algorithm := quantization_config.get("quant_algo") or ""):
        raise ValueError(f"the checkpoint is {algorithm}: {_RULE}")


def dense(files: Files, keys: Iterable[str]) -> dict[str, LazyWeight]:
    modules: dict[str, set[str]] = defaultdict(set)
    for key in keys:
        part = key.rpartition(".")[2]
        modules[key.removesuffix(part)].add(part)

    state = {}
    for stem, parts in modules.items():
        plain = parts
        if any(map(_QUANTISED_PART.fullmatch, parts)):
            plain = {
                part for part in parts if part == "bias" or ATTENTION_SCALE.search(stem + part)
            }
            read = functools.partial(_dequantise, files, stem, parts - plain - _INPUT_SCALES)
            state[f"{stem}weight"] = LazyWeight(read)
        for part in plain:
            state[stem + part] = LazyWeight(functools.partial(_plain, files, stem + part))
    return state


def _plain(files: Files, key: str) -> Tensor:
    tensor = files.read(key)
    if tensor.itemsize == 1 and tensor.dtype != torch.bool:
        raise ValueError(f"{key} is {tensor.dtype}: {_RULE}")
    return tensor


def _dequantise(files: Files, stem: str, parts: set[str]) -> Tensor:
    for producer in _PRODUCERS:
        names = (producer.codes, "weight_scale", producer.global_scale)
        if parts == set(names):
            break
    else:
        raise ValueError(f"{stem[:-1]} has {', '.join(sorted(parts))}: {_RULE}")

    codes, scales, global_scale = (files.read(stem + name) for name in names)
    if (codes.dtype, scales.dtype) != (torch.uint8, torch.float8_e4m3fn):
        raise ValueError(f"{stem[:-1]} is {codes.dtype} with {scales.dtype} scales: {_RULE}")
    shape = [*codes.shape[:-1], 2 * codes.shape[-1]]
    if shape != [*scales.shape[:-1], BLOCK * scales.shape[-1]] or global_scale.numel() != 1:
        raise ValueError(
            f"{stem[:-1]} has {shape} values, {list(scales.shape)} block scales and "
            f"{global_scale.numel()} global ones, but NVFP4 has block size 16 and one: {_RULE}"
        )
    check_block_scales(scales, stem + names[1], allow_nan=False)
    global_scale = global_scale.float().reshape(())
    factors = producer.apply(scales.float(), global_scale)
    bad = ~(global_scale.isfinite() & (global_scale >= 0) & factors.isfinite().all())
    refuse_any(bad, global_scale, stem + names[2], "it must give finite weights of the right sign")
    return decode_nvfp4(codes, factors)
