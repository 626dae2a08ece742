"""Refuses the server arguments that cannot work with our experts, and amends a few others."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.model_executor.model_runner_components import load_model_utils
from sglang.srt.server_args import ServerArgs

from fp4serve_client.integrations import _settings
from fp4serve_client.integrations.sglang._patch import wrap

_LONGEST_DEFAULT_SECONDS = 1800  # No default limit on a collective or a warm-up is longer.

_RENUMBERS = "renumbers the experts"
_OWN_EXPERTS = "would run the experts itself"
_OWN_LOADER = "would load the experts into the engine"
# Each argument has the values that work, and what is wrong with any other.
_LIMITS: dict[str, tuple[tuple[Any, ...], str]] = {
    "device": (("cuda", "cpu"), "has no fp4serve kernels"),
    "enable_two_batch_overlap": ((False,), "needs SGLang's own dispatchers"),
    "moe_a2a_backend": ((None, "none"), "sends tokens to the engine's own experts"),
    "dwdp_size": ((1,), "needs the experts' weights"),
    "enable_lora": ((None, False), "needs the experts' weights"),
    "enable_eplb": ((False,), _RENUMBERS),
    "ep_num_redundant_experts": ((0,), _RENUMBERS),
    "init_expert_location": (("trivial",), _RENUMBERS),
    "elastic_ep_backend": ((None,), _RENUMBERS),
    "ep_dispatch_algorithm": ((None,), _RENUMBERS),
    "enforce_shared_experts_fusion": ((False,), "makes shared experts into routed ones"),
    "enable_paged_experts": ((False,), _OWN_EXPERTS),
    "kt_weight_path": ((None,), _OWN_EXPERTS),
    "enable_nvidia_megakernel": ((False,), _OWN_EXPERTS),
    "enable_memory_saver": ((False,), "would discard what SGLang cannot reload"),
    "cuda_graph_persistence": ((None,), "would save graphs that hold this process's memory"),
    "load_format": (("auto", "safetensors"), _OWN_LOADER),
    "startup_weight_load_mode": (("serial",), _OWN_LOADER),
    "weight_cache_mode": (("off",), _OWN_LOADER),
}


def install() -> None:
    wrap(ServerArgs, "check_server_args", _check_and_amend)
    if _settings.address() != _settings.LOCAL:
        wait = _settings.wait_seconds()
        load_model_utils.UNBALANCED_MODEL_LOADING_TIMEOUT_S += wait
        os.environ.setdefault("SGLANG_WARMUP_TIMEOUT", str(_LONGEST_DEFAULT_SECONDS + wait))


def refuse_unsupported(arguments: ServerArgs) -> None:
    if torch.version.hip:
        raise ValueError("FP4SERVE_ADDRESS is set, and ROCm has no fp4serve kernels")
    resolved = resolving_view(arguments)
    for name, (allowed, problem) in _LIMITS.items():
        value = getattr(resolved, name, allowed[0])  # Not every version has every argument.
        if value not in allowed:
            flag = f"--{name.replace('_', '-')}{'' if value is True else f' {value}'}"
            raise ValueError(f"FP4SERVE_ADDRESS is set, and {flag} {problem}: leave it out")


def _check_and_amend(check: Callable[[ServerArgs], None], arguments: ServerArgs) -> None:
    """The launcher calls this, and then gives the arguments to its other processes."""
    check(arguments)
    refuse_unsupported(arguments)
    changes: dict[str, Any] = {
        "disable_shared_experts_fusion": True,
        "disable_flashinfer_cutlass_moe_fp4_allgather": True,
    }
    if _settings.address() != _settings.LOCAL:
        # While one rank waits for a server to restart, the others wait for it in a collective.
        resolved, wait = resolving_view(arguments), math.ceil(_settings.wait_seconds())
        changes["watchdog_timeout"] = resolved.watchdog_timeout + wait
        changes["dist_timeout"] = (resolved.dist_timeout or _LONGEST_DEFAULT_SECONDS) + wait
    declare_resolution(arguments, "fp4serve", **changes)
