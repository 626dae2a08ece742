"""The modules that stand in for a model's routed experts, and the hook that installs them."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp4serve_client.integrations._checks import Module
from fp4serve_client.integrations._experts import ExpertModel, Experts
from fp4serve_client.integrations.transformers import _guards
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
class BeforeLoadingQuantizer(HfQuantizer):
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


class RoutedExperts(nn.Module):
    """It follows `model.to(device)`, though it has no parameters."""

    is_last = False  # Checking for a failure stalls a GPU's queue, so only the last layer does it.

    def __init__(self, model: ExpertModel, layer: Experts, num_experts: int) -> None:
        super().__init__()
        self.layer = layer
        self.num_experts = num_experts
        self._model = model
        self._key = _guards.key_of(model)
        self._device: torch.device | None = None

    def place(self, device: torch.device) -> None:
        if device != self._device:
            self.layer.place(device)
            self._device = device

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._model.has_failed:
            self._model.recover()
        ids = top_k_index.masked_fill(top_k_index == self.num_experts, PADDING)
        out = self.layer(hidden_states.detach(), ids, top_k_weights.detach())
        if not self._model.is_local and (self.is_last or out.is_cpu):
            out = _guards.checked(out, self._key)
        if torch.is_grad_enabled():
            out = _guards.without_gradient(out, hidden_states, top_k_weights)
        return out

    def extra_repr(self) -> str:
        return f"{self.layer.name} {self._model}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self._device:
            self.place(fn(torch.empty(0, device=self._device)).device)
        return self


class RoutedLlama4Moe(Llama4TextMoe):
    """The original gives every expert every token, scaled by a weight that is mostly zero."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def replace_experts(model: nn.Module, source: ExpertModel) -> None:
    for path, module in list(model.named_modules()):
        parent_path, _, attribute = path.rpartition(".")
        if attribute != "experts" or not (name := source.find(path)):
            continue
        parent = model.get_submodule(parent_path)
        if llama4 := isinstance(parent, Llama4TextMoe):
            parent.__class__ = RoutedLlama4Moe
        elif not hasattr(module, "is_transposed"):
            raise ValueError(
                f"{path} is a {type(module).__name__}, which does not use transformers' experts "
                "interface: this model is unsupported"
            )
        experts, rows, columns = module.get_parameter("down_proj").shape
        transposed = llama4 or module.is_transposed
        shape = (experts, rows, columns) if transposed else (experts, columns, rows)
        layer = source.bind(Module(path, shape, llama4, partial(_activate, module)), name)
        parent.experts = RoutedExperts(source, layer, experts)
    source.check_bound()


def place_experts(model: nn.Module) -> None:
    """Put each layer's experts beside its router, once the model has been loaded."""
    layers = {path: it for path, it in model.named_modules() if isinstance(it, RoutedExperts)}
    for path, experts in layers.items():
        block = model.get_submodule(path.rpartition(".")[0])
        experts.place(next(chain(block.parameters(), model.parameters())).device)
    experts.is_last = True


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
