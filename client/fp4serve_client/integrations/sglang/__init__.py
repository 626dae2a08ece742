"""An SGLang plugin: with FP4SERVE_ADDRESS set, an engine's routed experts run where it says."""

import traceback

from fp4serve_client.integrations import _settings
from fp4serve_client.integrations._hooks import require_hooks

__all__ = ["register"]

_TESTED = "0.5.23 or 1.0.1"
_LAYERS = "sglang.srt.layers"
_RUNNER = "sglang.srt.model_executor.model_runner"
_LOADER = "sglang.srt.model_loader.loader:DefaultModelLoader"
_HOOKS = {
    "sglang.srt.arg_groups.model_override_base:resolving_view": "",
    "sglang.srt.arg_groups.overrides:declare_resolution": "",
    f"{_LAYERS}.moe.fused_moe_triton.layer:FusedMoE": "layer_id prefix quant_method",
    f"{_LAYERS}.moe.token_dispatcher.standard:StandardCombineInput": "hidden_states",
    f"{_LAYERS}.quantization.base_config:FusedMoEMethodBase.apply": "layer dispatch_output",
    "sglang.srt.managers.scheduler:Scheduler.process_batch_result": "batch result",
    "sglang.srt.managers.scheduler:Scheduler.run_event_loop": "",
    "sglang.srt.managers.utils:GenerationBatchResult": "copy_done",
    f"{_RUNNER}:ModelRunner.forward": "",
    f"{_RUNNER}:ModelRunner.load_model": "",
    f"{_RUNNER}:ModelRunnerOutput": "logits_output",
    f"{_RUNNER}_components.load_model_utils:UNBALANCED_MODEL_LOADING_TIMEOUT_S": "",
    f"{_RUNNER}_components.weight_updater:_unsupported_derived_weight_cache_error": "model",
    f"{_LOADER}._get_all_weights": "",
    f"{_LOADER}._prepare_weights": "revision fall_back_to_pt",
    f"{_LOADER}.load_model": "model_config device_config",
    "sglang.srt.server_args:ServerArgs.check_server_args": "",
}


def register() -> None:
    """SGLang calls this entry point in each of its processes."""
    if not _settings.address():
        return
    try:
        import sglang

        require_hooks(f"SGLang {sglang.__version__}", _TESTED, _HOOKS)
        from fp4serve_client.integrations.sglang import _arguments, _loader, _steps

        # SGLang's own registry of hooks would only log one that it cannot apply.
        _arguments.install()
        _loader.install()
        _steps.install()
    except Exception as error:
        traceback.print_exc()
        # SGLang would log an Exception, and then start without us.
        raise SystemExit(f"fp4serve cannot start in SGLang: {error}") from error
