"""Engines that would compute something else, or ignore the address, must fail at their start."""

import pytest

from tests.integrations.models import DATA, Draft
from tests.integrations.vllm.drafts import QWEN
from tests.integrations.vllm.driver import MARKS, EngineError
from tests.support.fleet import servers

pytest.importorskip("transformers")
pytestmark = MARKS

DEEP_EP = {"data_parallel_size": 2, "all2all_backend": "deepep_low_latency"}
REFUSED = [
    ("parallel_config", {"enable_eplb": True}, "--enable-eplb"),
    ("parallel_config", {"enable_dbo": True}, "--enable-dbo"),
    ("parallel_config", {"prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
    ("parallel_config", DEEP_EP, "--all2all-backend"),
    ("model_config", {"enable_sleep_mode": True}, "--enable-sleep-mode"),
    ("kernel_config", {"moe_backend": "deep_gemm_mega_moe"}, "--moe-backend"),
    ("kernel_config", {"monokernel": True}, "--monokernel"),
    ("additional_config", {"decode_backend": "latency_specialized"}, "--monokernel"),
]


def test_settings_that_need_a_gpu_are_refused_unless_they_are_defaults(start):
    engine = start(DATA / QWEN, "local")
    for section, settings, flag in REFUSED:
        (refusal,) = engine.probe("refusal_of", section, settings)
        assert refusal.startswith("FP4SERVE_ADDRESS is set"), settings
        assert flag in refusal
    assert engine.probe("all2all_backend_on_a_b200") == ["allgather_reducescatter"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True}, "--enable-lora"),
        ({"load_format": "dummy"}, "--load-format dummy"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config"),
    ],
)
def test_an_engine_that_needs_the_experts_itself_is_refused(options, message, start):
    with pytest.raises(EngineError, match=f"ValueError: FP4SERVE_ADDRESS is set.*{message}"):
        start(DATA / QWEN, "local", **options)


def test_a_reload_is_refused_before_it_changes_a_weight(start):
    engine = start(DATA / QWEN, "local")
    before = engine.generate()
    with pytest.raises(EngineError, match="weights cannot be reloaded"):
        engine.probe("reload_weights")
    assert engine.generate() == before


def test_a_pooling_model_that_would_miss_a_failure_is_refused(launch, address):
    engine, options = launch(address), {"runner": "pooling", "pipeline_parallel_size": 2}
    with pytest.raises(EngineError):
        engine.call("start", model=DATA / QWEN, enforce_eager=True, **options)
    assert "a pooling model would miss another rank's failed call" in engine.log()


def test_a_hook_that_has_moved_is_named(launch):
    owner = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"
    engine = launch("local")
    engine.call("rename", owner=owner, old="_get_quant_method", new="_find_quant_method")
    message = rf"vLLM 0\.\d+\.\d+ has moved a hook.*{owner}._get_quant_method cannot be found"
    with pytest.raises(EngineError, match=message):
        engine.call("start", model=DATA / QWEN)


def test_another_checkpoint_is_refused(start, device, tmp_path):
    draft = Draft.of(QWEN)
    draft.tensors["model.layers.0.mlp.experts.3.up_proj.weight"][-1, -1] ^= 0x80
    with (
        servers(device, QWEN, []) as (server,),
        pytest.raises(EngineError, match=f"ValueError.*from {QWEN} .*the model is tuned "),
    ):
        start(draft.save(tmp_path / "tuned"), server.address)


def test_another_activation_is_refused(start, device, tmp_path):
    layer, draft = "model.layers.0.mlp.experts", Draft.of("mo_gptoss_w4a4")
    draft.config["swiglu_limit"] = 5.0  # vLLM's gpt-oss always clamps at 7.
    with (
        servers(device, folder := draft.save(tmp_path / "clamped"), []) as (server,),
        pytest.raises(EngineError, match=f"ValueError: {layer} .*limit 5.*another activation"),
    ):
        start(folder, server.address)
