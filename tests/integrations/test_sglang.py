"""Compares real SGLang engines on the CPU with stock transformers on dequantised weights."""

import contextlib
import json
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path
from urllib.request import Request

import pytest

from tests.integrations.models import DATA, PROMPT, Draft, tiny_granite
from tests.support.fleet import calls_to, servers
from tests.support.server import free_address, get, wait_until

PYTHON = os.environ.get("SGLANG_PYTHON")
QWEN, DEEPSEEK = "mo_qwen3_w4a4", "ct_dsv3_w4a4"
STEPS = 6

pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.sglang,
    pytest.mark.skipif(not PYTHON, reason="needs SGLang: run `make test-sglang`"),
    pytest.mark.parametrize("device", ["cpu"], scope="session"),
]

_SCRIPTS = Path(__file__).with_name("sglang")
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # SGLang is installed uncompiled, since it imports only a part.
    "PYTHONPATH": str(_SCRIPTS),
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # It must list a core for each rank, but binds none.
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",  # Even an eager engine compiles its routers.
}

LAYOUTS = {
    "one-rank": {},
    "tensor-parallel": {"tp_size": 2},
    "expert-parallel": {"tp_size": 2, "ep_size": 2},
    "replicas": {"dp_size": 2},
    "split-attention": {"tp_size": 2, "attn_dp_size": 2},
    "pipeline": {"pp_size": 2},
}
# The first rank calls the server, so it should not be the one that has the request.
REQUESTS = {layout: {"routed_dp_rank": 1} for layout in ("replicas", "split-attention")}


@dataclass
class Run:
    status: int
    log: str
    folder: Path

    @property
    def result(self):
        assert self.status == 0, self.log
        return self.streamed

    @property
    def streamed(self):
        return json.loads((self.folder / "result.json").read_text())

    def reports(self, key, role="target"):
        """Returns what each rank found once it had loaded its model."""
        return [json.loads(file.read_text())[key] for file in self.folder.glob(f"{role}-*.json")]


@pytest.fixture
def engine(address, tmp_path):
    def run(folder, environment=None, request=(), **options):
        job, results = tmp_path / "job.json", tmp_path / "results"
        if request is not None:
            request = {"prompt": PROMPT[0].tolist(), "steps": STEPS, **dict(request)}
        job.write_text(json.dumps({"model_path": str(folder), "request": request, **options}))
        results.mkdir()
        done = subprocess.run(
            [PYTHON, _SCRIPTS / "engine.py", job, results],
            env=os.environ | _ENVIRONMENT | {"FP4SERVE_ADDRESS": address} | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return Run(done.returncode, done.stdout, results)

    return run


@pytest.fixture
def matches(address, serve, engine, check, tmp_path):
    def compare(draft, where="served", layout="one-rank", **options):
        folder = draft.save(tmp_path / "model")
        if where == "served":
            serve(folder)
        environment = {"FP4SERVE_ADDRESS": "local" if where == "local" else address}
        run = engine(folder, environment, REQUESTS.get(layout, {}), **LAYOUTS[layout], **options)
        assert len(run.result["tokens"]) == STEPS
        check(run.result, draft)
        ranks = 1 if layout == "one-rank" else 2
        assert run.reports("experts") == [[]] * ranks
        assert run.reports("may_fuse") == [False] * ranks
        return run

    return compare


def draft_of(name):
    """On a CPU, SGLang has no NVFP4 linears, and DeepSeek needs the published kind of config."""
    draft = Draft.of(name)
    if name == DEEPSEEK:
        draft = draft.dequantised(only="shared_experts").dequantised(only="layers.0")
        draft.config["quantization_config"]["ignore"] += ["re:.*shared_experts.*", "re:.*s.0.mlp.*"]
        yarn = {"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 256}
        draft.config["rope_parameters"] |= yarn
        draft.config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    return draft


def unquantised(draft):
    draft = draft.dequantised()
    del draft.config["quantization_config"]
    return draft


@pytest.mark.smoke
def test_deepseek_adds_shared_experts_and_scales_routed_ones_once(matches):
    """The processes are spawned, as a user's are, so each must find the plugin for itself."""
    draft = draft_of(DEEPSEEK)
    assert (draft.config["n_shared_experts"], draft.config["routed_scaling_factor"]) == (1, 2.5)
    matches(draft, layout="expert-parallel", fork=False)


@pytest.mark.parametrize("layout", ["one-rank", "tensor-parallel", "expert-parallel"])
@pytest.mark.parametrize("where", ["served", "local"])
@pytest.mark.parametrize("name", [QWEN, DEEPSEEK])
def test_an_engine_matches_the_reference(name, where, layout, matches):
    matches(draft_of(name), where, layout)


@pytest.mark.parametrize("layout", ["replicas", "split-attention", "pipeline"])
@pytest.mark.parametrize("where", ["served", "local"])
def test_ranks_may_have_different_requests_or_layers(where, layout, matches):
    matches(draft_of(DEEPSEEK), where, layout)


def test_nemotron_leaves_the_scaling_to_its_experts(serve, engine, check, tmp_path):
    """SGLang cannot read this config's list of exclusions, and would take attention for NVFP4."""
    serve(DATA / "mo_nemotronh_w4a4")
    draft = Draft.of("mo_nemotronh_w4a4")
    del draft.config["quantization_config"]
    layers = ["attention", "moe"]  # SGLang 0.5.23 knows only these older names.
    draft.config |= {"layers_block_type": layers, "mtp_layers_block_type": layers}
    draft.config["routed_scaling_factor"] = 2.5
    run = engine(draft.save(tmp_path / "model"), disable_radix_cache=True, max_running_requests=2)
    check(run.result, draft)
    assert run.reports("experts") == [[]]


def test_llama_4_has_its_router_weights_on_the_input(matches):
    """SGLang's text-only Llama 4 pairs the wrong columns in RoPE, so the queries are made zero."""
    draft = Draft.of("mo_llama4_w4a4")
    draft.tensors["model.layers.0.self_attn.q_proj.weight"].zero_()
    matches(draft)


def test_16_bit_experts_are_served_or_stay_in_the_engine(serve, engine, check, tmp_path):
    draft = tiny_granite()
    serve(folder := draft.save(tmp_path / "model"), quantize=True, layers=[range(1)])
    run = engine(folder)
    check(run.result, draft)
    assert run.reports("experts") == [["model.layers.1.block_sparse_moe.experts.w13_weight"]]


def test_a_draft_model_keeps_its_experts(serve, engine, tmp_path):
    """Its layer has the target's name. The engine only loads, as speculation needs sgl_kernel."""
    serve(DATA / QWEN)
    run = engine(
        DATA / QWEN,
        speculative_algorithm="STANDALONE",
        speculative_draft_model_path=str(unquantised(Draft.of(QWEN)).save(tmp_path / "draft")),
        speculative_draft_model_quantization="unquant",
    )
    assert run.reports("experts") == [[]], run.log
    assert run.reports("experts", "draft") == [["model.layers.0.mlp.experts.w13_weight"]]


def test_without_an_address_the_plugin_does_nothing(engine, check, tmp_path):
    draft = unquantised(Draft.of(QWEN))
    run = engine(draft.save(tmp_path / "model"), {"FP4SERVE_ADDRESS": ""})
    check(run.result, draft)
    assert run.reports("experts") == [["model.layers.0.mlp.experts.w13_weight"]]
    assert run.reports("may_fuse") == [True]


@pytest.mark.parametrize(
    ("layout", "sampling"),
    [
        *(pytest.param(each, {}, id=each) for each in ("one-rank", "split-attention", "pipeline")),
        pytest.param("one-rank", {"temperature": 1, "top_p": 0.9}, id="sampler-that-refuses-nan"),
    ],
)
def test_a_killed_server_gives_an_error_and_no_further_token(
    layout, sampling, engine, check, tmp_path
):
    """With two ranks, the one whose call fails is not the one that sends out the tokens."""
    draft, steps = draft_of(DEEPSEEK), 200
    folder = draft.save(tmp_path / "model")
    with servers("cpu", folder, ["--activations", "16bit"]) as (server,):
        environment = {"FP4SERVE_ADDRESS": server.address, "FP4SERVE_WAIT_SECONDS": "5"}
        interruption = {"server": server.process.pid}
        request = {"steps": steps, "sampling": sampling, "interruption": interruption}
        # With overlap, a CPU would find the failure a step early, before any rank could miss it.
        options = LAYOUTS[layout] | {"disable_overlap_schedule": layout != "one-rank"}
        run = engine(folder, environment, request | REQUESTS.get(layout, {}), **options)
    assert run.status != 0
    assert re.search(r"^fp4serve_client\S*Error: .*model.layers.1.mlp.experts", run.log, re.M), (
        run.log
    )
    assert 0 < len(run.streamed["tokens"]) < steps
    check(run.streamed, draft)  # A token from the failed step would have NaN beside it.


def test_the_watchdog_lets_a_step_wait_for_its_server(engine, check):
    with servers("cpu", QWEN, ["--activations", "16bit"]) as (server,):
        request = {"steps": 200, "interruption": {"server": server.process.pid, "seconds": 12}}
        environment = {"FP4SERVE_ADDRESS": server.address}
        run = engine(DATA / QWEN, environment, request, watchdog_timeout=2)
    assert len(run.result["tokens"]) == 200
    check(run.result, Draft.of(QWEN))


def test_the_command_line_waits_for_its_server_and_answers(device, tmp_path):
    address, http, log = free_address(), free_address(), tmp_path / "log"
    host, port = http.split(":")
    command = (
        f"{Path(PYTHON).with_name('sglang')} serve --model-path {DATA / QWEN} "
        f"--host {host} --port {port} "
        "--device cpu --attention-backend torch_native --sampling-backend pytorch "
        "--grammar-backend none --skip-tokenizer-init --max-total-tokens 512"
    )
    variables = os.environ | _ENVIRONMENT | {"FP4SERVE_ADDRESS": address}
    with log.open("w") as out:
        engine = subprocess.Popen(
            command.split(), env=variables, stdout=out, stderr=out, start_new_session=True
        )

    def has_logged(text):
        assert engine.poll() is None, log.read_text()
        return text in log.read_text()

    try:
        wait_until(lambda: has_logged("fp4serve: waiting up to"), 240)
        with servers(device, QWEN, ["--listen", address]) as (server,):
            wait_until(lambda: has_logged("ready to roll"), 120)
            before = calls_to(server)
            sampling = {"max_new_tokens": STEPS, "ignore_eos": True}
            asked = json.dumps({"input_ids": PROMPT[0].tolist(), "sampling_params": sampling})
            headers = {"Content-Type": "application/json"}
            status, body = get(Request(f"http://{http}/generate", asked.encode(), headers))
            assert (status, len(json.loads(body)["output_ids"])) == (200, STEPS)
            assert calls_to(server) >= before + STEPS
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)
        engine.wait()


def test_weights_cannot_be_updated(matches, tmp_path):
    run = matches(draft_of(QWEN), update=str(tmp_path / "model"))
    assert re.search(r"Updated: \(False, .*so the experts cannot change", run.log), run.log


def test_unsupported_arguments_are_refused_by_name(engine):
    two = LAYOUTS["expert-parallel"]
    refused = {
        "--moe-a2a-backend deepep": two | {"moe_a2a_backend": "deepep"},
        "--enable-two-batch-overlap": LAYOUTS["split-attention"]
        | {"enable_two_batch_overlap": True},
        "--enable-eplb": two | {"enable_eplb": True},
        "--ep-num-redundant-experts 2": two | {"ep_num_redundant_experts": 2},
        "--enable-lora": {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]},
        "--enforce-shared-experts-fusion": {"enforce_shared_experts_fusion": True},
        "--enable-memory-saver": {"enable_memory_saver": True},
        "--load-format dummy": {"load_format": "dummy"},
    }
    run = engine(DATA / QWEN, request=None, refused=list(refused.values()))
    messages = re.findall("^Refused: (.*)", run.log, re.M)
    assert len(messages) == len(refused), run.log
    for flag, message in zip(refused, messages, strict=True):
        assert message.startswith(f"FP4SERVE_ADDRESS is set, and {flag} ")


def test_a_moved_hook_stops_the_engine_at_its_start(engine):
    hook = "sglang.srt.model_loader.loader:DefaultModelLoader._get_all_weights"
    run = engine(DATA / QWEN, {"MOVED_HOOK": hook})
    assert run.status == 1
    assert f"has moved a hook that fp4serve needs: {hook}" in run.log.splitlines()[-1]
    assert run.reports("experts") == []


def test_a_bad_setting_stops_the_engine_at_its_start(engine):
    run = engine(DATA / QWEN, {"FP4SERVE_WAIT_SECONDS": "soon"})
    assert run.status == 1
    assert "FP4SERVE_WAIT_SECONDS is 'soon'" in run.log.splitlines()[-1]
