"""Runs an SGLang engine, in SGLang's environment: `engine.py JOB.json FOLDER`.

Nothing here imports fp4serve, so the plugin has to be found by its entry point. SGLang's other
processes import this file again, so what it does outside `run` holds for them too.
"""

import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from pathlib import Path

import torch
from sglang import Engine
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
from sglang.srt.runtime_context import get_exec

JOB, RESULTS = map(Path, sys.argv[1:])
VOCABULARY = list(range(128))

SMALL = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "max_total_tokens": 512,
    "log_level": "info",
}


def fill_gaps():
    """SGLang is complete only on Intel's CPUs, with its own kernels. No gap is near the experts."""
    # Torch's attention reads keys only from the cache, where DeepSeek's are latent.
    latent = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: latent)
    # Data-parallel attention asks for this.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1
    # Nemotron looks up ops that it never calls, and wants a float32 product for its router.
    for name in ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu"):
        setattr(torch.ops.sgl_kernel, name, None)
    torch.mm = lambda a, b, out_dtype=None: a.to(out_dtype or a.dtype) @ b.to(out_dtype or b.dtype)


def reporting(load_model):
    def load(runner):
        load_model(runner)
        report = {
            "experts": [name for name, _ in runner.model.named_parameters() if ".w13_" in name],
            "may_fuse": not get_exec().moe.disable_shared_experts_fusion,
        }
        role = "draft" if runner.is_draft_worker else "target"
        (RESULTS / f"{role}-{os.getpid()}.json").write_text(json.dumps(report))

    return load


def interrupt(server, seconds=None):
    """Kills the server, or freezes it for a time."""
    os.kill(server, signal.SIGSTOP if seconds else signal.SIGKILL)
    if seconds:
        time.sleep(seconds)
        os.kill(server, signal.SIGCONT)


def generate(engine, prompt, steps, sampling=(), interruption=None, **request):
    """Writes each token down as it comes, since a failure ends this process without warning."""
    greedy = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}
    stream = engine.generate(
        input_ids=prompt,
        sampling_params=greedy | dict(sampling),
        return_logprob=True,
        token_ids_logprob=VOCABULARY,
        stream=True,
        **request,
    )
    for count, chunk in enumerate(stream):
        rows = chunk["meta_info"]["output_token_ids_logprobs"]
        logprobs = [[logprob for logprob, *_ in row] for row in rows]
        written = RESULTS / "next.json"
        written.write_text(json.dumps({"tokens": chunk["output_ids"], "logprobs": logprobs}))
        written.replace(RESULTS / "result.json")
        if interruption and count == 0:
            interrupt(**interruption)


def run(request, refused=(), update=None, fork=True, **options):
    if fork:  # SGLang spawns its processes, and each then spends most of a test's time on imports.
        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    for each in refused:
        try:
            Engine(**SMALL | options | each).shutdown()
        except ValueError as error:
            print(f"Refused: {error}", flush=True)
    if request:
        engine = Engine(**SMALL | options)
        if update:
            print(f"Updated: {engine.update_weights_from_disk(update)}", flush=True)
        generate(engine, **request)
        engine.shutdown()


fill_gaps()
ModelRunner.load_model = reporting(ModelRunner.load_model)
if moved := os.environ.get("MOVED_HOOK"):
    owner, _, name = moved.rpartition(".")
    delattr(pkgutil.resolve_name(owner), name)

if __name__ == "__main__":
    run(**json.loads(JOB.read_text()))
