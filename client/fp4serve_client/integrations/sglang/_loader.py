"""Builds an engine's model without its experts, and binds ours in their place.

The experts' tensors are dropped before the model's `load_weights`, which differs for every family.
"""

import inspect
import json
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_parallel, get_schedule, get_server_args
from torch import Tensor, nn

from fp4serve_client.integrations import _settings
from fp4serve_client.integrations._experts import ExpertModel
from fp4serve_client.integrations._open import identify, open_model
from fp4serve_client.integrations.sglang import _arguments, _steps
from fp4serve_client.integrations.sglang._method import ExpertsMethod
from fp4serve_client.integrations.sglang._patch import wrap
from fp4serve_proto.checkpoints.recipes import read_recipes


class _Load:
    """One load of the target model. A draft model has none, and so keeps its experts."""

    experts: ExpertModel | None = None


_load: ContextVar[_Load] = ContextVar("load")
_log = logging.getLogger(__name__)


def install() -> None:
    wrap(ModelRunner, "load_model", _load_runner)
    wrap(DefaultModelLoader, "load_model", _load_model)
    wrap(DefaultModelLoader, "_get_all_weights", _drop_experts)
    wrap(FusedMoE, "__init__", _build_layer)


def _load_runner(load_model: Callable[[ModelRunner], None], runner: ModelRunner) -> None:
    if runner.is_draft_worker:  # Its layers may have the target's names, and other weights.
        load_model(runner)
        return
    _arguments.refuse_unsupported(get_server_args())  # Not every launcher has checked them.
    token = _load.set(load := _Load())
    try:
        load_model(runner)
    finally:
        _load.reset(token)
    if not load.experts:
        raise ValueError(
            f"FP4SERVE_ADDRESS is set, but {type(runner.loader).__name__} has loaded the model "
            "without fp4serve: this way of loading is unsupported"
        )
    _steps.watch(runner, load.experts)


def _load_model(
    load_model: Callable[..., nn.Module],
    loader: DefaultModelLoader,
    *,
    model_config: ModelConfig,
    device_config: Any,
) -> nn.Module:
    if load := _load.get(None):
        load.experts = _open(loader, model_config)
    model = load_model(loader, model_config=model_config, device_config=device_config)
    if load and load.experts:
        _bind(model, load.experts, torch.device(device_config.device))
    return model


def _open(loader: DefaultModelLoader, config: ModelConfig) -> ExpertModel:
    folder, files, is_safetensors = loader._prepare_weights(
        config.model_path, revision=config.revision, fall_back_to_pt=False
    )
    if not is_safetensors:
        raise ValueError(f"FP4SERVE_ADDRESS is set, but {folder} has no safetensors files")
    read_recipes(lambda name: _read_json(Path(folder, name)))
    checkpoint = identify(folder, files, is_from_hub=not Path(config.model_path).is_dir())
    return open_model(_settings.address(), checkpoint, _max_tokens())


def _read_json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.exists() else None


def _max_tokens() -> int:
    """Under data-parallel attention, a layer gets the tokens of every replica."""
    schedule = get_schedule()
    is_chunked = (schedule.chunked_prefill_size or 0) > 0
    tokens = schedule.chunked_prefill_size if is_chunked else schedule.max_prefill_tokens
    return int(tokens * get_parallel().attn_dp_size)


def _experts() -> ExpertModel | None:
    load = _load.get(None)
    return load.experts if load else None


def _build_layer(build: Callable[..., None], layer: FusedMoE, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(build).bind(layer, *args, **kwargs)
    given = call.arguments
    if (experts := _experts()) and not layer.is_shared_fused_moe:
        path = given.get("prefix") or f"layers.{given['layer_id']}.experts"  # A few give none.
        if name := experts.find(path):
            given["quant_method"] = ExpertsMethod(experts, path, name)
    build(*call.args, **call.kwargs)


def _drop_experts(
    get_all: Callable[..., Iterator[tuple[str, Tensor]]], *args: Any, **kwargs: Any
) -> Iterator[tuple[str, Tensor]]:
    """A tensor is a view of a mapped file, so one that is dropped here is never read."""
    experts, weights = _experts(), get_all(*args, **kwargs)
    return (each for each in weights if not (experts and experts.replaces(each[0])))


def _bind(model: nn.Module, experts: ExpertModel, device: torch.device) -> None:
    if get_parallel().pp_size == 1:  # A stage may be all dense.
        experts.check_bound()
    blocks = {
        layer: block
        for block in model.modules()
        for layer in block.children()
        if isinstance(layer, FusedMoE) and isinstance(layer.quant_method, ExpertsMethod)
    }
    for layer, block in blocks.items():
        layer.quant_method.bind(layer, block)
        layer.quant_method.experts.place(device)
    _log.info("fp4serve runs %d layers of experts %s", len(blocks), experts)
