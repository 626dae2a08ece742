"""Builds an engine's model without its experts, and calls the server in their place.

The experts' tensors are dropped before the model's `load_weights`, which differs for every family.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from fp4serve_client.integrations._checks import Module, activation_function
from fp4serve_client.integrations._remote import RemoteModel
from fp4serve_proto.checkpoints.header import read_entries
from fp4serve_proto.checkpoints.identity import Identity
from fp4serve_proto.checkpoints.recipes import read_recipes

_LOAD_FORMATS = ("auto", "hf", "safetensors")
# Each of vLLM's activations has our name, and the number that it adds to up.
_ACTIVATIONS = {
    "silu": ("swiglu", 0),
    "swigluoai": ("swiglu_oai", 1),
    "swigluoai_uninterleave": ("swiglu_oai", 1),
    "gelu": ("geglu", 0),
    "gelu_tanh": ("geglu_tanh", 0),
    "relu2_no_mul": ("relu2", 0),
}

_building: ContextVar[RemoteModel | None] = ContextVar("building")  # Only Loader sets it.


def check_engine(config: VllmConfig) -> None:
    parallel = config.parallel_config
    problems = {
        "a CUDA graph or a compiled model would not call the server: add --enforce-eager": (
            not config.model_config.enforce_eager
        ),
        "EPLB renumbers the experts: leave out --enable-eplb": parallel.enable_eplb,
        "--data-parallel-size is unsupported: start separate engines on the one server": (
            parallel.data_parallel_size > 1
        ),
        "prefill context parallelism is unsupported: leave out --prefill-context-parallel-size": (
            parallel.prefill_context_parallel_size > 1
        ),
        "LoRA needs the experts' weights: leave out --enable-lora": config.lora_config is not None,
    }
    for problem, wrong in problems.items():
        if wrong:
            raise ValueError(f"FP4SERVE_ADDRESS is set, and {problem}")


class RemoteMethod(FusedMoEMethodBase):
    """This "quantisation method" holds no weights, and calls the server."""

    def __init__(self, layer: RoutedExperts, remote: RemoteModel, name: str) -> None:
        moe = layer.moe_config
        super().__init__(moe)
        if layer.expert_map_manager.num_fused_shared_experts:
            raise ValueError(
                f"{layer.layer_name} has its shared experts fused in, and the server holds only "
                "routed ones: set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0"
            )
        shape = moe.num_experts, moe.intermediate_size, moe.hidden_dim
        module = Module(
            layer.layer_name, shape, layer.apply_router_weight_on_input, _activation(layer)
        )
        self._call = remote.bind(module, name)
        # Every rank has the same tokens, and vLLM adds up their results. One call for them all
        # reads each expert once, where a call from each rank would read it again and again.
        self._calls = moe.tp_rank == moe.ep_rank == 0

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        pass

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def apply(
        self, layer: RoutedExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        """The caller runs the shared experts, and applies any routed scaling factor."""
        return self._call(x, topk_ids, topk_weights) if self._calls else torch.zeros_like(x)


def _activation(layer: RoutedExperts) -> Callable[[Tensor, Tensor], Tensor]:
    theirs, limit, alpha = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha
    ours, beta = _ACTIVATIONS.get(theirs, (None, None))
    if ours is None or layer.swiglu_beta not in (None, beta):
        raise ValueError(
            f"{layer.layer_name} computes {theirs}, with swiglu_beta {layer.swiglu_beta}, which "
            "the server does not: this model is unsupported"
        )
    return activation_function(
        ours, limit or None, None if ours == "swiglu" and alpha == 1 else alpha
    )


@functools.cache
def install(address: str) -> None:
    Loader.address = address
    for load_format in _LOAD_FORMATS:
        register_model_loader(load_format)(Loader)
    local_method = RoutedExperts._get_quant_method

    def choose_method(layer: RoutedExperts, *args: Any) -> Any:
        try:
            remote = _building.get()
        except LookupError:
            raise ValueError(
                f"FP4SERVE_ADDRESS is set, and --load-format "
                f"{get_current_vllm_config().load_config.load_format} would keep the experts in "
                f"the engine: use one of {', '.join(_LOAD_FORMATS)}"
            ) from None
        name = remote and remote.find(layer.layer_name)
        return RemoteMethod(layer, remote, name) if remote and name else local_method(layer, *args)

    # PluggableLayer.register_oot goes by the class's name, and would miss gpt-oss's subclass.
    RoutedExperts._get_quant_method = choose_method


class Loader(DefaultModelLoader):
    address: str
    _remote: RemoteModel | None = None

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        # A draft model's layers may have the same names as the server's, and other weights.
        if model_config.runner_type != "draft":
            check_engine(vllm_config)
            self._remote = self._connect(model_config)
        token = _building.set(self._remote)
        try:
            model: nn.Module = super().create_model(vllm_config, model_config, prefix)
        finally:
            _building.reset(token)
        # A pipeline stage may have only dense layers.
        if self._remote and vllm_config.parallel_config.pipeline_parallel_size == 1:
            self._remote.check_bound()
        return model

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, Tensor]]:
        """A tensor is a view of a mapped file, so one that is dropped here is never read."""
        for key, tensor in super().get_all_weights(model_config, model):
            if not (self._remote and self._remote.replaces(key)):
                yield key, tensor

    def _connect(self, config: ModelConfig) -> RemoteModel:
        read_recipes(lambda name: get_hf_file_to_dict(name, config.model, config.revision))
        folder, files, *_ = self._prepare_weights(
            config.model, None, config.revision, False, ["*.safetensors"]
        )
        weight_map = {
            entry.name: os.path.relpath(file, folder)
            for file in files
            for entry in read_entries(Path(file))
        }
        is_id = not Path(config.model).is_dir()  # vLLM has downloaded every file already.
        checkpoint = Identity(Path(folder), weight_map, (lambda file: None) if is_id else None)
        return RemoteModel(self.address, weight_map, checkpoint)
