"""Runs in vLLM's environment, and obeys the commands that arrive on a socket: `engine.py FD`.

Nothing here imports fp4serve, so the plugin has to be found by its entry point.
"""

import contextlib
import json
import pkgutil
import socket
import sys
import traceback
import uuid

from vllm import LLM, SamplingParams

SMALL = {
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 32 << 20,
    "enable_prefix_caching": False,
}


class Commands:
    def start(self, **options):
        self.llm = LLM(worker_extension_cls="probes.Probes", **SMALL | options)
        self.engine = self.llm.llm_engine

    def add(self, prompt, max_tokens):
        sampling = SamplingParams(
            temperature=0, max_tokens=max_tokens, logprobs=-1, ignore_eos=True, detokenize=False
        )
        self.engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, sampling)

    def next_token(self):
        """Returns all that the request has generated, or None once no rank has a request."""
        while self.engine.has_unfinished_requests():
            for request in self.engine.step():
                (output,) = request.outputs
                logprobs = [[it[token].logprob for token in sorted(it)] for it in output.logprobs]
                return {"tokens": list(output.token_ids), "logprobs": logprobs}
        return None

    def probe(self, name, arguments):
        return self.llm.collective_rpc(name, args=tuple(arguments))

    def rename(self, owner, old, new):
        owner = pkgutil.resolve_name(owner)
        setattr(owner, new, getattr(owner, old))
        delattr(owner, old)

    def allow_ungated_experts(self):
        """A CPU build has no kernel for such experts, and its last check refuses them."""
        from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

        strict = FusedMoEConfig.__post_init__

        def lenient(config):
            with contextlib.suppress(NotImplementedError):
                strict(config)

        FusedMoEConfig.__post_init__ = lenient


def main():
    commands = Commands()
    with socket.socket(fileno=int(sys.argv[1])) as test:
        for line in test.makefile():
            name, arguments = json.loads(line)
            try:
                reply = {"result": getattr(commands, name)(**arguments)}
            except Exception:
                reply = {"error": traceback.format_exc()}
            test.sendall(f"{json.dumps(reply)}\n".encode())


if __name__ == "__main__":
    main()
