"""A quantiser that quantises nothing: the one hook between building a model and filling it."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

_METHOD: Any = "fp4serve"


@register_quantization_config(_METHOD)
class BeforeLoading(QuantizationConfigMixin):
    """`prepare` is called once, with the model on the meta device."""

    def __init__(self, prepare: Callable[[PreTrainedModel], None]) -> None:
        self.quant_method, self.prepare = _METHOD, prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class RemoteExpertsQuantizer(HfQuantizer):
    quantization_config: BeforeLoading

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self.quantization_config.prepare(model)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        del self.quantization_config.prepare  # it holds the checkpoint's files open

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False
