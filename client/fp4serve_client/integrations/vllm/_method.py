"""Stands in for the "quantisation method" of one MoE layer. It gives vLLM no weights to load."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import (
    SharedExperts,
    SharedExpertsOrder,
)
from vllm.platforms import current_platform

from fp4serve_client.integrations._checks import Module, activation_function
from fp4serve_client.integrations._experts import WHOLE, ExpertModel, Share

# Each of vLLM's activations has our name, and the number that it adds to up.
_ACTIVATIONS = {
    "silu": ("swiglu", 0),
    "swigluoai": ("swiglu_oai", 1),
    "swigluoai_uninterleave": ("swiglu_oai", 1),
    "gelu": ("geglu", 0),
    "gelu_tanh": ("geglu_tanh", 0),
    "relu2_no_mul": ("relu2", 0),
}


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, layer: RoutedExperts, model: ExpertModel, name: str) -> None:
        super().__init__(layer.moe_config)
        if layer.expert_map_manager.num_fused_shared_experts:
            raise ValueError(
                f"{layer.layer_name} has its shared experts fused in, and fp4serve holds only "
                "routed ones: set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0"
            )
        self._model = model
        self._name = name
        self._is_served = not model.is_local

    def bind(self, runner: MoERunner) -> None:
        """Call it once the model is built, since some models then amend their layers' configs."""
        layer, moe = runner.routed_experts, self.moe
        module = Module(
            layer.layer_name,
            (moe.num_experts, moe.intermediate_size, moe.hidden_dim),
            layer.apply_router_weight_on_input,
            _activation(layer),
            moe.intermediate_size_per_partition_unpadded != moe.intermediate_size_per_partition,
        )
        self.experts = self._model.bind(module, self._name, self._share())
        # vLLM says which routers mask padding from 0.35 on. Masking it again would cost a kernel.
        is_masked = getattr(runner.router, "masks_padding", type(runner.router) is FusedTopKRouter)
        # They take the mask's first rows, though, which are not those of a later rank's chunk.
        self._has_chunk = self._is_served and moe.is_sequence_parallel
        is_masked = is_masked and current_platform.is_cuda() and not self._has_chunk
        self._masks = envs.VLLM_MOE_SKIP_PADDING and not is_masked

    @property
    def supports_internal_mk(self) -> bool:
        """If true, vLLM gathers no tokens, and each data-parallel rank sends its own."""
        return self._is_served

    @property
    def mk_can_overlap_shared_experts(self) -> bool:
        return self._is_served

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        pass

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: SharedExperts | None,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """vLLM applies any routed scaling factor, and adds the shared experts' result."""
        pending = self.experts.send(x, topk_ids, topk_weights, self._padding(x))
        if shared_experts is not None:  # This does nothing if vLLM runs them at another time.
            shared_experts(shared_experts_input, SharedExpertsOrder.MK_INTERNAL_OVERLAPPED)
        return pending.wait()

    def _share(self) -> Share:
        moe = self.moe
        ranks = moe.tp_size * moe.ep_size  # One of the two is 1, and both count across replicas.
        if not self._is_served:
            return Share(moe.tp_rank + moe.ep_rank, ranks)
        if ranks == 1 or moe.is_sequence_parallel:
            return WHOLE
        return Share(get_tp_group().rank_in_group, get_tp_group().world_size)

    def _padding(self, x: Tensor) -> Tensor | None:
        """Only a CPU's compiler traces this, and would fix the mask's length."""
        if not self._masks or torch.compiler.is_compiling():
            return None
        context = get_forward_context()
        mask: Tensor | None = context.is_padding
        if mask is None:
            return None
        if self._has_chunk and context.dp_metadata:
            tokens = context.dp_metadata.num_tokens_across_dp_cpu[self.moe.dp_rank]
            if len(mask) == tokens:  # Some models have split the mask already.
                mask = _chunk_of(mask)
        return mask if len(mask) == len(x) else None  # Rows gathered from other ranks have none.


def _chunk_of(mask: Tensor) -> Tensor:
    """Split it as sequence parallelism splits tokens, padding them to fill the last chunks."""
    group = get_tp_group()
    if missing := -len(mask) % group.world_size:
        mask = torch.nn.functional.pad(mask, (0, missing), value=True)
    return mask.view(group.world_size, -1).select(0, group.rank_in_group)


def _activation(layer: RoutedExperts) -> Callable[[Tensor, Tensor], Tensor]:
    theirs, limit, alpha = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha
    ours, beta = _ACTIVATIONS.get(theirs, (None, None))
    if ours is None or layer.swiglu_beta not in (None, beta):
        raise ValueError(
            f"{layer.layer_name} computes {theirs}, with swiglu_beta {layer.swiglu_beta}, which "
            "fp4serve does not: this model is unsupported"
        )
    return activation_function(
        ours, limit or None, None if ours == "swiglu" and alpha == 1 else alpha
    )
