"""A vLLM plugin: with FP4SERVE_ADDRESS set, an engine's routed experts run where it says."""

from fp4serve_client.integrations import _settings
from fp4serve_client.integrations._hooks import require_hooks

__all__ = ["register"]

_TESTED = "0.33 to 0.36"
_MOE = "vllm.model_executor.layers.fused_moe"
_METHOD = f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase"
_LOADER = "vllm.model_executor.model_loader:DefaultModelLoader"
_HOOKS = {
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method": "",
    f"{_MOE}.router.fused_topk_router:FusedTopKRouter": "",
    f"{_MOE}.runner.moe_runner:MoERunner": "router routed_experts",
    f"{_MOE}.runner.shared_experts:SharedExperts.forward": "order",
    f"{_MOE}.runner.shared_experts:SharedExpertsOrder.MK_INTERNAL_OVERLAPPED": "",
    f"{_METHOD}.apply": "x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_METHOD}.maybe_roundup_sizes": "hidden_size intermediate_size_per_partition",
    f"{_METHOD}.mk_can_overlap_shared_experts": "",
    f"{_METHOD}.supports_internal_mk": "",
    f"{_LOADER}._prepare_weights": "allow_patterns_overrides",
    f"{_LOADER}.create_model": "vllm_config model_config prefix",
    f"{_LOADER}.get_all_weights": "model_config model",
    f"{_LOADER}.load_model": "vllm_config model_config prefix",
    "vllm.envs:VLLM_MOE_SKIP_PADDING": "",
    "vllm.envs:VLLM_RAISE_ON_LOGIT_NANS": "",
    "vllm.forward_context:DPMetadata": "num_tokens_across_dp_cpu",
    "vllm.forward_context:ForwardContext": "dp_metadata is_padding",
    "vllm.sequence:IntermediateTensors": "",
    "vllm.v1.outputs:AsyncModelRunnerOutput.get_output": "",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": "",
}


def register() -> None:
    """vLLM calls this entry point in each of its processes."""
    if _settings.address():
        import vllm

        require_hooks(f"vLLM {vllm.__version__}", _TESTED, _HOOKS)
        from fp4serve_client.integrations.vllm import _config, _loader, _steps

        _config.install()
        _loader.install()
        _steps.install()
