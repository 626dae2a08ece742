"""vLLM's "quantisation method" for a layer that has no weights, and calls the server."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from fp4serve_client.integrations._remote import RemoteModel


def check_engine(config: VllmConfig) -> None:
    parallel = config.parallel_config
    for wrong, problem in [
        (
            not config.model_config.enforce_eager,
            "a CUDA graph or a compiled model would not call the server: add --enforce-eager",
        ),
        (parallel.enable_eplb, "EPLB renumbers the experts: leave out --enable-eplb"),
        (
            parallel.data_parallel_size > 1,
            "--data-parallel-size is unsupported: start separate engines on the one server",
        ),
        (
            parallel.prefill_context_parallel_size > 1,
            "prefill context parallelism is unsupported: leave out --prefill-context-parallel-size",
        ),
        (
            config.lora_config is not None,
            "LoRA needs the experts' weights: leave out --enable-lora",
        ),
    ]:
        if wrong:
            raise ValueError(f"FP4SERVE_ADDRESS is set, and {problem}")


class RemoteMethod(FusedMoEMethodBase):
    def __init__(self, layer: RoutedExperts, remote: RemoteModel, name: str) -> None:
        super().__init__(moe := layer.moe_config)
        if layer.expert_map_manager.num_fused_shared_experts:
            raise ValueError(
                f"{layer.layer_name} has its shared experts fused in, and the server holds only "
                "routed ones: set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0"
            )
        self._call = remote.bind(
            layer.layer_name,
            name,
            (moe.num_experts, moe.intermediate_size, moe.hidden_dim),
            router_weight_on_input=layer.apply_router_weight_on_input,
        )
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
