"""Compares real vLLM engines on the CPU with stock transformers on dequantised weights."""

import contextlib
import json
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.integrations.models import DATA, PROMPT, Draft, tiny_granite
from tests.support.fleet import addresses, calls_to, servers, shard
from tests.support.manual import Terminal, example
from tests.support.server import free_address, get, wait_until

PYTHON = os.environ.get("VLLM_PYTHON")
QWEN = "mo_qwen3_w4a4"

pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not PYTHON, reason="needs vLLM: run `make test-vllm`"),
    pytest.mark.parametrize("device", ["cpu"], scope="session"),
]

_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # Even an eager engine compiles its sampler.
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # engine.py sends its workers a function.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class EngineError(Exception):
    pass


@pytest.fixture
def engine(address, tmp_path):
    def run(folder, environment=None, **options):
        job, result = tmp_path / "job.json", tmp_path / "result.json"
        defaults = {"model": str(folder), "prompt": PROMPT[0].tolist(), "enforce_eager": True}
        job.write_text(json.dumps(defaults | options))
        done = subprocess.run(
            [PYTHON, Path(__file__).with_name("engine.py"), job, result],
            env=os.environ | _ENVIRONMENT | {"FP4SERVE_ADDRESS": address} | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            raise EngineError(done.stdout)
        return json.loads(result.read_text())

    return run


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("ct_qwen3_w4a4", {}, id="one-rank", marks=pytest.mark.smoke),
        pytest.param(QWEN, {"tensor_parallel_size": 2}, id="tensor-parallel"),
        pytest.param(
            QWEN, {"tensor_parallel_size": 2, "enable_expert_parallel": True}, id="expert-parallel"
        ),
    ],
)
def test_an_engine_gives_the_references_tokens(name, options, serve, engine, check):
    serve(DATA / name)
    result = engine(DATA / name, **options)
    assert result["expert_parameters"] == [[]] * options.get("tensor_parallel_size", 1)
    assert result["tokens"] == check(result, Draft.of(name))


@pytest.mark.parametrize("name", ["mo_gptoss_w4a4", "mo_llama4_w4a4"])
def test_fused_checkpoints_load(name, serve, engine, check):
    serve(DATA / name)
    result = engine(DATA / name)
    assert result["expert_parameters"] == [[]]
    check(result, Draft.of(name))


def test_deepseek_adds_shared_experts_and_scales_routed_ones_once(serve, engine, check, tmp_path):
    """On a CPU, vLLM has no NVFP4 linears, and no latent attention of this size."""
    serve(DATA / "ct_dsv3_w4a4")
    draft = Draft.of("ct_dsv3_w4a4").dequantised(only="shared_experts").dequantised(only="layers.0")
    del draft.config["quantization_config"]
    draft.config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # DeepSeek has these.
    folder = draft.save(tmp_path / "model")
    result = engine(folder, {"VLLM_MLA_DISABLE": "1"}, tensor_parallel_size=2)
    assert result["expert_parameters"] == [[], []]
    check(result, draft)


def test_16_bit_experts_are_served_or_stay_local(serve, engine, check, tmp_path):
    draft = tiny_granite()
    serve(folder := draft.save(tmp_path / "model"), quantize=True, layers=[range(1)])
    result = engine(folder)
    assert {name.split(".")[2] for name in result["expert_parameters"][0]} == {"1"}
    check(result, draft)


def test_without_an_address_the_plugin_does_nothing(engine, check, tmp_path):
    draft = tiny_granite()
    result = engine(draft.save(tmp_path / "model"), {"FP4SERVE_ADDRESS": ""})
    assert {name.split(".")[2] for name in result["expert_parameters"][0]} == {"0", "1"}
    check(result, draft)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"enforce_eager": False}, "add --enforce-eager"), ({"load_format": "dummy"}, "format dummy")],
)
def test_an_engine_that_would_not_call_the_server_is_refused(options, message, serve, engine):
    serve(DATA / QWEN)
    with pytest.raises(EngineError, match=f"ValueError: FP4SERVE_ADDRESS is set.*{message}"):
        engine(DATA / QWEN, **options)


def test_another_checkpoint_or_activation_is_refused(engine, tmp_path):
    draft = Draft.of(QWEN)
    draft.tensors["model.layers.0.mlp.experts.3.up_proj.weight"][-1, -1] ^= 0x80
    with servers("cpu", QWEN, []) as (server,):
        environment = {"FP4SERVE_ADDRESS": server.address}
        with pytest.raises(EngineError, match=f"ValueError.*from {QWEN} .*the model is tuned "):
            engine(draft.save(tmp_path / "tuned"), environment)
    layer, draft = "model.layers.0.mlp.experts", Draft.of("mo_gptoss_w4a4")
    draft.config["swiglu_limit"] = 5  # vLLM's gpt-oss always clamps at 7.
    with (
        servers("cpu", folder := draft.save(tmp_path / "clamped"), []) as (server,),
        pytest.raises(EngineError, match=f"ValueError: {layer} .*limit 5.*another activation"),
    ):
        engine(folder, {"FP4SERVE_ADDRESS": server.address})


def test_nemotron_is_found_under_its_name_on_disk(serve, engine, check, tmp_path):
    """vLLM cannot read this config's list of exclusions, and would take attention for NVFP4."""
    serve(DATA / "mo_nemotronh_w4a4")
    draft = Draft.of("mo_nemotronh_w4a4")
    del draft.config["quantization_config"]
    result = engine(draft.save(tmp_path / "model"), ungated=True, enable_prefix_caching=False)
    assert result["expert_parameters"] == [[]]
    check(result, draft)


def test_shards_take_the_place_of_a_server(engine, check):
    with servers("cpu", QWEN, *([*shard(n), "--activations", "16bit"] for n in range(2))) as both:
        result = engine(DATA / QWEN, {"FP4SERVE_ADDRESS": ",".join(addresses(both))})
        assert all(map(calls_to, both))
    assert result["tokens"] == check(result, Draft.of(QWEN))


def test_the_pages_command_answers_a_request(serve, address, device, tmp_path):
    serve(DATA / QWEN)
    terminal, (host, port) = (
        Terminal(tmp_path, device, Path(PYTHON).parent),
        free_address().split(":"),
    )
    terminal.swaps |= {"127.0.0.1:50051": address, "/models/Qwen3-30B-A3B-NVFP4": DATA / QWEN}
    # The command asks for the version of `vllm`, and this build is installed as `vllm-cpu`.
    (metadata,) = Path(PYTHON).parents[1].glob("lib/*/site-packages/vllm_cpu-*.dist-info")
    (alias := tmp_path / metadata.name.replace("vllm_cpu", "vllm")).mkdir()
    shutil.copy(metadata / "METADATA", alias)
    terminal.variables |= _ENVIRONMENT | {"PYTHONPATH": str(tmp_path), "VLLM_TARGET_DEVICE": "cpu"}
    small = f"--skip-tokenizer-init --max-model-len 64 --kv-cache-memory-bytes {32 << 20}"
    command = example("docs/integrations.md", "vllm serve").strip()
    with terminal.running(f"{command} {small} --host {host} --port {port} >&2") as engine:

        def is_up():
            assert engine.poll() is None
            with contextlib.suppress(OSError):
                return get(f"http://{host}:{port}/health")[0] == 200

        wait_until(is_up, 240)
        asked = {"prompt": PROMPT[0].tolist(), "max_tokens": 4, "ignore_eos": True}
        headers = {"Content-Type": "application/json"}
        url = f"http://{host}:{port}/v1/completions"
        status, body = get(urllib.request.Request(url, json.dumps(asked).encode(), headers))
    assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 4)
