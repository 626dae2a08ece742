"""Compares real vLLM engines on a Hopper GPU with vLLM's own Marlin, in each graph mode.

An engine takes over a minute to start, so they all start together, and need 16 cores.
"""

import contextlib
import importlib.util
import json
import os
import signal
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support.bench_steps import BENCHMARKS
from tests.support.bound import local_servers
from tests.support.fleet import addresses, calls_to, servers

sys.path.append(str(BENCHMARKS))  # Its scripts import each other by bare names.

import random_checkpoint
from vllm_engine import Engine, distance, greedy, logprobs_of, prompt_logprobs, prompts

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.vllm,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs a CUDA build of vLLM"),
]

LAYERS, STEPS, KILLED_AT = 4, 48, 10
PROMPTS = prompts(7, 64, 0)  # The graphs have room for 8 requests, and for 512 tokens.
UNCOMPILED, COMPILED = 0, 3
MODES = {
    "eager": (UNCOMPILED, "NONE"),
    "decode-graphs": (UNCOMPILED, "FULL_DECODE_ONLY"),
    "full-graphs": (UNCOMPILED, "FULL"),
    "breakable-graphs": (UNCOMPILED, "PIECEWISE"),
    "piecewise-graphs": (COMPILED, "PIECEWISE"),
    "default": (COMPILED, "FULL_AND_PIECEWISE"),
}
CASES = [
    *(("qwen", experts, mode) for experts in ("served", "local") for mode in MODES),
    *(("glm", experts, "default") for experts in ("served", "local")),
]


def peers_mode(mode):
    """Inductor rounds the rest of a model differently, which moves it twice as far as Humming."""
    return "default" if MODES[mode][0] == COMPILED else "eager"


def with_shared_experts(folder):
    """Make it a GLM-4.5, which also has a routed scaling factor and another router."""
    hidden, inner = random_checkpoint.HIDDEN, random_checkpoint.INTERMEDIATE
    config, index = (
        json.loads((folder / name).read_text())
        for name in ("config.json", "model.safetensors.index.json")
    )
    tensors = {}
    for mlp in (f"model.layers.{layer}.mlp" for layer in range(LAYERS)):
        config["quantization_config"]["ignore"].append(f"{mlp}.shared_experts*")
        tensors[f"{mlp}.gate.e_score_correction_bias"] = torch.zeros(random_checkpoint.EXPERTS)
        for name, shape in {
            "gate": (inner, hidden),
            "up": (inner, hidden),
            "down": (hidden, inner),
        }.items():
            tensors[f"{mlp}.shared_experts.{name}_proj.weight"] = torch.randn(shape).bfloat16() / 64
    save_file(tensors, folder / "shared.safetensors", {"format": "pt"})
    index["weight_map"] |= dict.fromkeys(tensors, "shared.safetensors")
    config |= {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "n_routed_experts": config.pop("num_experts"),
        "n_shared_experts": 1,
        "first_k_dense_replace": 0,
        "routed_scaling_factor": 2.5,
        "use_qk_norm": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture(scope="module")
def fleet(request, tmp_path_factory):
    """Gives a function that returns an engine once it has started, and the servers that may die."""
    selected = {item.name.partition("[")[2] for item in request.session.items}
    cases = [case for case in CASES if f"{'-'.join(case)}]" in selected]
    folder, started = tmp_path_factory.mktemp("engines"), {}
    models = {name: random_checkpoint.write(folder / name, LAYERS) for name in ("qwen", "glm")}
    with_shared_experts(models["glm"])
    with contextlib.ExitStack() as stack:

        def start(family, experts, mode, address="", **variables):
            if mode == "breakable-graphs":
                variables["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
            log = folder / f"{family}-{experts}-{mode}.log"
            engine = Engine(log, address, VLLM_CACHE_ROOT=str(folder / "cache"), **variables)
            compiled, graphs = MODES[mode]
            config = {
                "mode": compiled,
                "cudagraph_mode": graphs,
                "cudagraph_capture_sizes": [8, 512],
            }
            starting = stack.enter_context(engine).start(
                models[family],
                2048,
                compilation_config=config,
                moe_backend="auto" if address else experts,
                max_model_len=256,
                max_num_batched_tokens=512,
                max_num_seqs=8,
            )
            started[family, experts, mode] = engine, starting

        def find(*key):
            engine, starting = started[key]
            assert not starting.exception(), engine.log.read_text()[-6000:]
            return engine

        for family, mode in {(family, peers_mode(mode)) for family, _, mode in cases}:
            for peer in ("marlin", "humming"):
                start(family, peer, mode)
        # A layer's experts are the same in both models, so one server has them for both.
        main, only, *replicas = stack.enter_context(
            local_servers("cuda", models["qwen"], *[[]] * 4)
        )
        for family, experts, mode in cases:
            start(family, experts, mode, main.address if experts == "served" else "local")
        start("qwen", "only", "decode-graphs", only.address, FP4SERVE_WAIT_SECONDS="10")
        start("qwen", "replicas", "decode-graphs", ",".join(addresses(replicas)))
        yield find, only, replicas


def generate(llm, victim=None):
    """Return each request's tokens and their log-probabilities, and any error."""
    engine, outputs, failure = llm.llm_engine, {}, None
    for index, prompt in enumerate(PROMPTS):
        engine.add_request(f"{index}-{victim}", prompt, greedy(STEPS, logprobs=0))
    try:
        for step in range(2 * STEPS):
            if victim and step == KILLED_AT:
                os.kill(victim, signal.SIGKILL)
            if engine.has_unfinished_requests():
                outputs |= {each.request_id: each.outputs[0] for each in engine.step()}
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    found = [outputs[key] for key in sorted(outputs)]
    return (
        [list(it.token_ids) for it in found],
        [logprobs_of(it.token_ids, it.logprobs) for it in found],
        failure,
    )


@pytest.mark.parametrize(("family", "experts", "mode"), CASES)
def test_an_engine_is_as_close_to_marlin_as_humming_is(family, experts, mode, fleet):
    find, *_ = fleet
    engine = find(family, experts, mode)
    tokens, decoded, failure = engine.run(generate).result()
    assert not failure
    whole = [
        {"prompt_token_ids": prompt["prompt_token_ids"] + own}
        for prompt, own in zip(PROMPTS, tokens, strict=True)
    ]
    peers = [find(family, peer, peers_mode(mode)) for peer in ("marlin", "humming")]
    ours, marlin, humming = (it.run(prompt_logprobs, PROMPTS).result() for it in (engine, *peers))
    ratios = [distance(ours, marlin) / distance(humming, marlin)]
    marlin, humming = (
        [row[-STEPS:] for row in peer.run(prompt_logprobs, whole).result()] for peer in peers
    )
    ratios.append(distance(decoded, marlin) / distance(humming, marlin))
    print("The distance from Marlin over Humming's, in the prompt and as it decodes:", ratios)
    assert max(ratios) < 1.5


def test_killing_the_only_server_gives_an_error_and_no_further_token(fleet):
    find, only, _ = fleet
    engine = find("qwen", "only", "decode-graphs")
    expected, *_ = engine.run(generate).result()
    tokens, _, failure = engine.run(generate, only.process.pid).result()
    assert failure.startswith("Error: ")
    for own, whole in zip(tokens, expected, strict=True):
        assert KILLED_AT - 2 <= len(own) <= KILLED_AT + 2  # Two steps are in flight at a time.
        assert own == whole[: len(own)]
    assert f"for the server at {only.address}" in engine.log.read_text()


def test_generation_goes_on_unchanged_on_a_replica_and_after_a_restart(fleet):
    find, _, replicas = fleet
    engine = find("qwen", "replicas", "decode-graphs")
    expected = engine.run(generate).result()
    spare, used = sorted(replicas, key=calls_to)
    assert engine.run(generate, used.process.pid).result() == expected
    stalled = engine.run(generate, spare.process.pid)
    spare.process.wait()
    with servers("cuda", engine.log.with_name("qwen"), spare.flags):
        assert stalled.result() == expected
