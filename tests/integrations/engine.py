"""Runs a vLLM engine, in vLLM's environment: `engine.py JOB.json RESULT.json`.

Nothing here imports fp4serve, so the plugin has to be found by its entry point.
"""

import contextlib
import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig


def expert_parameters(worker):
    named = worker.get_model().named_parameters()
    return [name for name, _ in named if ".w13_" in name or ".w2_" in name]


def suppressing(method):
    def call(self):
        with contextlib.suppress(NotImplementedError):
            method(self)

    return call


def run(prompt, ungated=False, **options):
    if ungated:  # A CPU build has no kernel for such experts, and its last check refuses them.
        FusedMoEConfig.__post_init__ = suppressing(FusedMoEConfig.__post_init__)
    engine = LLM(
        skip_tokenizer_init=True,
        max_model_len=64,
        max_num_batched_tokens=64,
        max_num_seqs=2,
        max_logprobs=-1,
        kv_cache_memory_bytes=32 << 20,
        **options,
    )
    sampling = SamplingParams(
        temperature=0, max_tokens=6, logprobs=-1, ignore_eos=True, detokenize=False
    )
    (request,) = engine.generate({"prompt_token_ids": prompt}, sampling)
    (output,) = request.outputs
    return {
        "tokens": list(output.token_ids),
        "logprobs": [[step[token].logprob for token in sorted(step)] for step in output.logprobs],
        "expert_parameters": engine.collective_rpc(expert_parameters),
    }


if __name__ == "__main__":
    job, result = map(Path, sys.argv[1:])
    result.write_text(json.dumps(run(**json.loads(job.read_text()))))
