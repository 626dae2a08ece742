"""Runs the families and checkpoints that need something of their own from the plugin."""

import pytest

from tests.integrations.models import DATA, Draft, tiny_granite
from tests.integrations.vllm.drafts import QWEN, deepseek, kimi
from tests.integrations.vllm.driver import MARKS
from tests.support.fleet import addresses, calls_to, frozen, servers, shard
from tests.support.server import wait_until

pytest.importorskip("transformers")
pytestmark = MARKS


@pytest.mark.parametrize("name", ["mo_gptoss_w4a4", "mo_llama4_w4a4"])
def test_fused_checkpoints_load(name, serve, address, start, check):
    serve(DATA / name)
    engine = start(DATA / name, address)
    assert engine.probe("layers_in_vllm") == [[]]
    check(engine.generate(), Draft.of(name))


def test_shared_experts_run_between_send_and_wait(start, check, device, tmp_path):
    folder, flag = deepseek().save(tmp_path / "model"), tmp_path / "paused"
    with servers(device, folder, []) as (server,):
        engine = start(folder, server.address)
        engine.probe("pause_in_shared_experts", flag)
        engine.add()
        calls = calls_to(server)
        with frozen(server):
            engine.send("next_token")
            wait_until(flag.exists)  # So they did not wait for the answer.
        wait_until(lambda: calls_to(server) > calls)  # So the call was sent before they ran.
        flag.unlink()
        engine.receive()
        check(engine.finish(), deepseek())


def test_16_bit_experts_are_served_or_stay_in_vllm(serve, address, start, check, tmp_path):
    draft = tiny_granite()
    serve(folder := draft.save(tmp_path / "model"), quantize=True, layers=[range(1)])
    engine = start(folder, address)
    assert engine.probe("layers_in_vllm") == [[1]]
    check(engine.generate(), draft)


def test_without_an_address_the_plugin_does_nothing(start, check, tmp_path):
    draft = tiny_granite()
    engine = start(draft.save(tmp_path / "model"), "")
    assert engine.probe("layers_in_vllm") == [[0, 1]]
    check(engine.generate(), draft)


def test_nemotron_is_found_under_its_name_on_disk(serve, address, launch, check, tmp_path):
    """vLLM cannot read this config's list of exclusions, and would take attention for NVFP4."""
    serve(DATA / "mo_nemotronh_w4a4")
    draft = Draft.of("mo_nemotronh_w4a4")
    del draft.config["quantization_config"]
    engine = launch(address)
    engine.call("allow_ungated_experts")
    engine.call("start", model=draft.save(tmp_path / "model"), enforce_eager=True)
    assert engine.probe("layers_in_vllm") == [[]]
    check(engine.generate(), draft)


@pytest.mark.parametrize("is_local", [False, True], ids=["served", "local"])
def test_kimi_may_pad_its_experts_for_two_ranks(is_local, serve, address, start, check, tmp_path):
    """vLLM has only CUDA kernels for its attention."""
    draft, reference = kimi()
    serve(folder := draft.save(tmp_path / "model"))
    variables = {"VLLM_MLA_DISABLE": "0", "VLLM_KIMI_K3_GEMM_AR": "0"}
    engine = start(folder, "local" if is_local else address, variables, tensor_parallel_size=2)
    assert min(engine.probe("intermediate_size_in_vllm")) > draft.config["moe_intermediate_size"]
    engine.probe("skip_attention")
    check(engine.generate(), reference)


def test_shards_take_the_place_of_a_server(start, check, device):
    with servers(device, QWEN, *([*shard(n), "--activations", "16bit"] for n in range(2))) as both:
        result = start(DATA / QWEN, ",".join(addresses(both))).generate()
        assert all(map(calls_to, both))
    assert result["tokens"] == check(result, Draft.of(QWEN))
