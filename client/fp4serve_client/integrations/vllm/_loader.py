"""Builds an engine's model without its experts, and binds ours in their place.

The experts' tensors are dropped before the model's `load_weights`, which differs for every family.
"""

import functools
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.worker.worker_base import WorkerWrapperBase

from fp4serve_client.integrations import _settings
from fp4serve_client.integrations._experts import ExpertModel
from fp4serve_client.integrations._open import identify, open_model
from fp4serve_client.integrations.vllm import _steps
from fp4serve_client.integrations.vllm._config import check_engine, check_model
from fp4serve_client.integrations.vllm._method import ExpertsMethod
from fp4serve_proto.checkpoints.recipes import read_recipes

_LOAD_FORMATS = ("auto", "hf", "safetensors")

_building: ContextVar["Loader"] = ContextVar("building")
_log = init_logger("vllm.fp4serve")  # vLLM shows only the loggers under its own.


@functools.cache
def install() -> None:
    for load_format in _LOAD_FORMATS:
        register_model_loader(load_format)(Loader)
    own_method = RoutedExperts._get_quant_method

    def choose_method(layer: RoutedExperts, *args: Any) -> Any:
        if not (loader := _building.get(None)):
            raise ValueError(
                f"FP4SERVE_ADDRESS is set, and --load-format "
                f"{get_current_vllm_config().load_config.load_format} would keep the experts in "
                f"the engine: use one of {', '.join(_LOAD_FORMATS)}"
            )
        return loader.method_for(layer) or own_method(layer, *args)

    # PluggableLayer.register_oot goes by the class's name, and would miss gpt-oss's subclass.
    RoutedExperts._get_quant_method = choose_method
    WorkerWrapperBase.reload_weights = _refuse_reload  # It would otherwise pass the call on.


def _refuse_reload(worker: WorkerWrapperBase, *args: Any, **kwargs: Any) -> NoReturn:
    """vLLM would overwrite some weights, and then fail or leave our experts as they were."""
    raise ValueError("FP4SERVE_ADDRESS is set, so weights cannot be reloaded: restart the engine")


def _is_draft(engine: VllmConfig, model: ModelConfig) -> bool:
    """A draft model's layers may have the same names as the target's, and other weights."""
    speculation = engine.speculative_config
    if speculation and model is speculation.draft_model_config:  # It may be a copy of the target's.
        return model is not speculation.target_model_config
    return bool(model.runner_type == "draft")


class Loader(DefaultModelLoader):
    _experts: ExpertModel | None = None

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        if not _is_draft(vllm_config, model_config):
            check_engine(vllm_config)
            self._experts = self._open(vllm_config, model_config)
        self._methods: dict[RoutedExperts, ExpertsMethod] = {}
        model: nn.Module = super().load_model(vllm_config, model_config, prefix)
        if self._experts:
            device = torch.device(vllm_config.device_config.device)
            for method in self._methods.values():
                method.experts.place(device)
            _steps.watch(self._experts)
            _log.info("fp4serve runs %d layers of experts %s", len(self._methods), self._experts)
        return model

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        token = _building.set(self)
        try:
            model: nn.Module = super().create_model(vllm_config, model_config, prefix)
        finally:
            _building.reset(token)
        if not self._experts:
            return model
        check_model(model)
        if vllm_config.parallel_config.pipeline_parallel_size == 1:  # A stage may be all dense.
            self._experts.check_bound()
        runners = {it.routed_experts: it for it in model.modules() if isinstance(it, MoERunner)}
        for layer, method in self._methods.items():
            method.bind(runners[layer])
        # The key of vLLM's cache of compiled code has this, but none of our variables.
        vllm_config.additional_config["fp4serve"] = {
            "version": version("fp4serve"),
            "is_local": self._experts.is_local,
            "layers": [layer.layer_name for layer in self._methods],
        }
        return model

    def method_for(self, layer: RoutedExperts) -> ExpertsMethod | None:
        if self._experts and (name := self._experts.find(layer.layer_name)):
            self._methods[layer] = ExpertsMethod(layer, self._experts, name)
        return self._methods.get(layer)

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, Tensor]]:
        """A tensor is a view of a mapped file, so one that is dropped here is never read."""
        for key, tensor in super().get_all_weights(model_config, model):
            if not (self._experts and self._experts.replaces(key)):
                yield key, tensor

    def _open(self, engine: VllmConfig, config: ModelConfig) -> ExpertModel:
        read_recipes(lambda name: get_hf_file_to_dict(name, config.model, config.revision))
        folder, files, *_ = self._prepare_weights(
            config.model, None, config.revision, False, ["*.safetensors"]
        )
        checkpoint = identify(folder, files, is_from_hub=not Path(config.model).is_dir())
        max_tokens = engine.scheduler_config.max_num_batched_tokens
        return open_model(_settings.address(), checkpoint, max_tokens)
