"""Loads transformers models whose routed experts run on a server, or on our kernels."""

import copy
import os
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig, PreTrainedModel

from fp4serve_client._transport.channel import Credentials
from fp4serve_client.integrations._open import open_model
from fp4serve_client.integrations.transformers import _weights
from fp4serve_client.integrations.transformers._experts import (
    BeforeLoading,
    place_experts,
    replace_experts,
)

__all__ = ["checkpoint_digest", "from_pretrained"]

_MAX_TOKENS = 2048  # A longer prompt goes to a server in slices.
_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only"),
    *("proxies", "revision", "subfolder", "token"),
)
# The first four would shard the experts or renumber them.
_REFUSED_OPTIONS = (
    *("distributed_config", "device_mesh", "tp_plan", "tp_size"),
    *("gguf_file", "quantization_config", "state_dict", "trust_remote_code", "variant"),
)


def from_pretrained(
    path: str | os.PathLike[str],
    address: str | Sequence[str],
    *,
    model_class: Any = None,
    credentials: Credentials | None = None,
    **kwargs: Any,
) -> Any:
    """Load a model without its routed experts, which it calls on a server instead.

    Its other NVFP4 linears are dequantised to the model's dtype.

    Args:
        path: Give the server's checkpoint, as a folder or a Hugging Face id.
        address: It names the server or the shards, as for `Client`. With "local", the experts run
            on our kernels in this process.
        model_class: The default is the one that AutoModelForCausalLM would choose.
        credentials: The default is `Credentials.from_environment()`.
        kwargs: Options such as dtype or device_map go to `model_class.from_pretrained`.
    """
    if Path(path).is_file():
        raise ValueError(f"{path} is a file: give the checkpoint's folder, with its config.json")
    for option in _REFUSED_OPTIONS:
        if kwargs.pop(option, None):
            raise ValueError(f"{option} does not work with fp4serve's experts: leave it out")
    hub = {option: kwargs.pop(option) for option in _HUB_OPTIONS if option in kwargs}
    hub = _weights.pin_revision(path, hub)
    wants_info = kwargs.pop("output_loading_info", False)
    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))

    config, kwargs = _read_config(path, hub, kwargs)
    if dtype in (None, "auto"):
        dtype = config.dtype or torch.bfloat16
    if model_class is None:
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{config.model_type} is no causal language model: give model_class")
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    elif not issubclass(model_class, PreTrainedModel):
        raise TypeError(f"model_class is {model_class.__name__}: give the model's own class")
    if type(text_config := config.get_text_config()) is model_class.config_class:
        config = text_config  # The checkpoint is multimodal.
    files = _weights.Files(path, hub)
    if files.find("adapter_config.json"):  # transformers would apply it, but we would not.
        raise ValueError(f"{path} has an adapter (adapter_config.json): merge it into the weights")
    experts = open_model(address, files.identity(), _MAX_TOKENS, credentials)
    if "generation_config" not in kwargs and files.find("generation_config.json"):
        kwargs["generation_config"] = GenerationConfig.from_pretrained(path, **hub)

    # Which tensors are wanted is known only once transformers has built the empty model.
    state: dict[str, _weights.LazyWeight] = {}

    def prepare(model: PreTrainedModel) -> None:
        replace_experts(model, experts)
        state.update(_weights.dense(files, filterfalse(experts.replaces, files.keys)))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _weights.ATTENTION_SCALE.pattern}

    model, info = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        quantization_config=BeforeLoading(prepare),
        dtype=dtype,
        output_loading_info=True,
        **kwargs,
    )
    if missing := sorted(info["missing_keys"]):
        message = f"{path} lacks {len(missing)} of the model's tensors, such as {missing[0]}"
        raise ValueError(message)
    place_experts(model)
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    return (model, info) if wants_info else model


def checkpoint_digest(path: str | os.PathLike[str], **hub_options: Any) -> str:
    """Return the `revision` that layers made from this checkpoint must be uploaded with.

    `hub_options`, such as revision or token, are those of `from_pretrained`.
    """
    return _weights.Files(path, _weights.pin_revision(path, hub_options)).identity().whole_digest()


def _read_config(
    path: str | os.PathLike[str], hub: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the config without its quantiser, and the options that it did not take."""
    if "config" in kwargs:
        config = copy.deepcopy(kwargs.pop("config"))
    else:
        config, kwargs = AutoConfig.from_pretrained(
            path, return_unused_kwargs=True, trust_remote_code=False, **hub, **kwargs
        )
    _weights.check_scheme(path, hub, config.to_dict())
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    return config, kwargs
