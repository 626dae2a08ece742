"""Building an engine's model without its experts, and keeping their tensors from it.

They are dropped before the model's own `load_weights`, which differs for every family.
"""

import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from fp4serve_client.integrations._remote import RemoteModel
from fp4serve_client.integrations.vllm._method import RemoteMethod, check_engine

_LOAD_FORMATS = ("auto", "hf", "safetensors")

_building: ContextVar[RemoteModel | None] = ContextVar("building")  # unset under other loaders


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
            self._remote = RemoteModel(self.address, self._keys(model_config))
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

    def _keys(self, config: ModelConfig) -> Iterator[str]:
        _, files, *_ = self._prepare_weights(
            config.model, None, config.revision, False, ["*.safetensors"]
        )
        for file in files:
            with safe_open(file, "pt") as opened:
                yield from opened.keys()
