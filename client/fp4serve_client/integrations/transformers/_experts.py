"""The modules that stand in for a model's routed experts, and the hook that installs them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp4serve_client.integrations._checks import Module
from fp4serve_client.integrations._remote import RemoteLayer, RemoteModel
from fp4serve_kernels.runtime import PADDING

_METHOD: Any = "fp4serve"


@register_quantization_config(_METHOD)
class BeforeLoading(QuantizationConfigMixin):
    """Calls `prepare` on the empty model. Only a quantiser has a hook just before loading."""

    def __init__(self, prepare: Callable[[PreTrainedModel], None]) -> None:
        self.quant_method = _METHOD
        self.prepare = prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class RemoteExpertsQuantizer(HfQuantizer):
    quantization_config: BeforeLoading

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self.quantization_config.prepare(model)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        del self.quantization_config.prepare  # It holds the checkpoint's files open.

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False


class _WithoutGradient(torch.autograd.Function):
    """Fails a backward pass, which would otherwise go round the experts to a wrong gradient."""

    @staticmethod
    def forward(context: Any, layer: RemoteLayer, *inputs: Tensor) -> Tensor:
        context.layer_name = layer.name
        return layer(*inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(f"{context.layer_name} runs on a server, which computes no gradients")


class RemoteExperts(nn.Module):
    def __init__(self, layer: RemoteLayer, num_experts: int) -> None:
        super().__init__()
        self.layer = layer
        self.num_experts = num_experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ids = top_k_index.masked_fill(top_k_index == self.num_experts, PADDING)
        if not torch.is_grad_enabled():
            return self.layer(hidden_states, ids, top_k_weights)
        out: Tensor = _WithoutGradient.apply(self.layer, hidden_states, ids, top_k_weights)  # type: ignore[no-untyped-call]
        return out

    def extra_repr(self) -> str:
        return self.layer.name


class RemoteLlama4Moe(Llama4TextMoe):
    """The original gives every expert every token, scaled by a weight that is mostly zero."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def replace_experts(model: nn.Module, remote: RemoteModel) -> None:
    for path, module in list(model.named_modules()):
        parent_path, _, attribute = path.rpartition(".")
        if attribute != "experts" or not (name := remote.find(path)):
            continue
        parent = model.get_submodule(parent_path)
        if llama4 := isinstance(parent, Llama4TextMoe):
            parent.__class__ = RemoteLlama4Moe
        elif not hasattr(module, "is_transposed"):
            raise ValueError(
                f"{path} is a {type(module).__name__}, which does not use transformers' experts "
                "interface: this model is unsupported"
            )
        experts, rows, columns = module.get_parameter("down_proj").shape
        transposed = llama4 or module.is_transposed
        shape = (experts, rows, columns) if transposed else (experts, columns, rows)
        layer = remote.bind(Module(path, shape, llama4, partial(_activate, module)), name)
        parent.experts = RemoteExperts(layer, experts)
    remote.check_bound()


def _activate(experts: Any, gate: Tensor, up: Tensor) -> Tensor:
    """With one column of each, it does not matter whether the module interleaves them."""
    activated: Tensor
    if isinstance(experts, Llama4TextExperts):
        activated = experts.act_fn(gate) * up
    elif experts.has_gate:
        activated = experts._apply_gate(torch.cat([gate, up], dim=1))
    else:
        activated = experts.act_fn(up)
    return activated
