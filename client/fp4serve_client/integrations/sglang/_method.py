"""Stands in for the "quantisation method" of one MoE layer. It gives SGLang no weights to load."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import BypassedTopKOutput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.utils import is_cuda
from torch import Tensor, nn

from fp4serve_client.integrations._checks import Module, activation_function
from fp4serve_client.integrations._experts import ExpertModel, Share

# A layer that is given a routed scaling factor must apply it. But off CUDA the blocks of these
# files, and their subclasses, apply it themselves.
_SCALED_BY_THE_BLOCK = {
    f"sglang.srt.models.{name}" for name in ("deepseek_v2", "glm4_moe", "glm4_moe_lite", "minicpm5")
}
# The key is SGLang's name, and whether the experts are gated.
_ACTIVATIONS = {
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu_tanh",
    ("relu2", False): "relu2",
}


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, model: ExpertModel, path: str, name: str) -> None:
        self._model = model
        self._path = path
        self._name = name

    def create_weights(self, layer: FusedMoE, moe_intermediate_size: int, **rest: Any) -> None:
        self._intermediate_size = moe_intermediate_size

    def create_moe_runner(self, layer: FusedMoE, moe_runner_config: MoeRunnerConfig) -> None:
        """A layer with no runner gets plain ids and weights from its router."""

    def bind(self, layer: FusedMoE, block: nn.Module) -> None:
        """Call it once the model is built, since some models then amend their layers' configs."""
        config = layer.moe_runner_config
        _check_layout(config, self._path)
        module = Module(
            self._path,
            (layer.num_experts, self._intermediate_size, layer.hidden_size),
            config.apply_router_weight_on_input,
            _activation(config, self._path),
            is_padded=True,  # Some models round I up, even on one rank.
        )
        ranks = layer.moe_ep_size * layer.moe_tp_size
        share = Share(layer.moe_ep_rank * layer.moe_tp_size + layer.moe_tp_rank, ranks)
        self.experts = self._model.bind(module, self._name, share)
        self._scale = _scale(config, block)
        _keep_global_ids(layer)
        # SGLang refuses to update the weights of a running model if any module has this.
        layer._derived_weight_cache_error = "FP4SERVE_ADDRESS is set, so the experts cannot change"

    def apply(
        self, layer: FusedMoE, dispatch_output: StandardDispatchOutput
    ) -> StandardCombineInput:
        """Where SGLang knows that a row is padding, its router has made that row's ids -1."""
        routing = dispatch_output.topk_output
        if isinstance(routing, BypassedTopKOutput):  # The model expects its kernel to route.
            routing = routing.to_standard(layer.layer_id)
        weights = routing.topk_weights
        if self._scale != 1:
            weights = weights.float() * self._scale
        return StandardCombineInput(
            self.experts(dispatch_output.hidden_states, routing.topk_ids, weights)
        )


def _check_layout(config: MoeRunnerConfig, path: str) -> None:
    problems = {
        "has its shared experts fused in": config.num_fused_shared_experts,
        "wants each expert's own result": (
            config.no_combine or getattr(config, "no_combine_rows", False)
        ),
        "has router weights on its input, and a scale on its output": (
            config.apply_router_weight_on_input and config.routed_scaling_factor not in (None, 1)
        ),
    }
    for problem, wrong in problems.items():
        if wrong:
            raise ValueError(f"{path} {problem}: this model is unsupported")


def _activation(config: MoeRunnerConfig, path: str) -> Callable[[Tensor, Tensor], Tensor]:
    ours = _ACTIVATIONS.get((config.activation, config.is_gated))
    alpha, beta, limit = config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit
    if ours == "swiglu" and alpha and beta in (None, 1):
        return activation_function("swiglu_oai", limit, alpha)
    # With no alpha, SGLang applies this limit after SiLU, and fp4serve would apply it before.
    if ours is None or alpha or beta or limit:
        raise ValueError(
            f"{path} computes {config.activation}, with alpha {alpha}, beta {beta} and limit "
            f"{limit}, which fp4serve does not: this model is unsupported"
        )
    return activation_function(ours, config.swiglu_limit or None, None)


def _scale(config: MoeRunnerConfig, block: nn.Module) -> float:
    """A model that scales in its router, or on every device, gives its layers no factor."""
    files = {each.__module__ for each in type(block).__mro__}
    if config.routed_scaling_factor is None or (not is_cuda() and files & _SCALED_BY_THE_BLOCK):
        return 1
    return float(config.routed_scaling_factor)


def _keep_global_ids(layer: FusedMoE) -> None:
    """Under expert parallelism, the dispatcher would number each rank's experts from 0."""
    if not hasattr(layer.dispatcher, "skip_local_expert_mapping"):
        raise RuntimeError(
            f"FP4SERVE_ADDRESS is set, but SGLang has moved a hook that fp4serve needs: "
            f"{type(layer.dispatcher).__name__} has no skip_local_expert_mapping"
        )
    layer.dispatcher.skip_local_expert_mapping = True
