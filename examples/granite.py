"""Run IBM's Granite 3.1 MoE through transformers, with its experts in NVFP4 on a server.

It prints a reply to a prompt, and the perplexity beside that of the original bfloat16 model.
"""

import argparse
import contextlib
import math
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp4serve_client import Client, MoELayer, quantize
from fp4serve_client.integrations.transformers import checkpoint_digest, from_pretrained

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).parent / "text"
WINDOW = 1024  # This many tokens are scored together.
LARGEST_NVFP4 = 6 * 448


@contextlib.contextmanager
def serving(*flags):
    """Run `fp4serve serve` on free ports, and yield its address."""
    command = [sys.executable, "-m", "fp4serve_server", "serve", "--log-level=warning", *flags]
    command += ["--listen=127.0.0.1:0", "--metrics=127.0.0.1:0", "--no-store"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = server.stdout.readline()  # The line starts with "Serving on ADDRESS".
            if not ready:
                sys.exit("The server did not start.")
            yield ready.split()[2]
        finally:
            server.terminate()


def reply(model, tokenizer, prompt):
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def perplexity(model, tokens):
    """Every token but the first is predicted once."""
    loss = 0.0
    for inputs, targets in zip(tokens[:-1].split(WINDOW), tokens[1:].split(WINDOW), strict=True):
        logits = model(inputs[None], use_cache=False).logits[0]
        loss += F.cross_entropy(logits.float(), targets, reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def upload_calibrated(model, tokens, client, digest):
    """Run the original on the tokens, and upload each layer with the input scales they need.

    The checkpoint's digest, as their revision, tells `from_pretrained` what they were made from.
    """

    def upload(experts, inputs):
        x, ids, _ = inputs
        gate, up = experts.gate_up_proj.chunk(2, dim=1)
        routed = (x[(ids == expert).any(dim=1)] for expert in range(len(up)))
        inner = [F.silu(r @ g.T) * (r @ u.T) for r, g, u in zip(routed, gate, up, strict=True)]
        layer = MoELayer(
            gate=quantize(gate),
            up=quantize(up),
            down=quantize(experts.down_proj),
            input_scale=x.abs().max().item() / LARGEST_NVFP4,
            down_input_scale=torch.cat(inner).abs().max().item() / LARGEST_NVFP4,
        )
        client.put_weights(names[experts], layer, revision=digest)

    names = {module: name for name, module in model.named_modules() if name.endswith(".experts")}
    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(upload))
        model(tokens[None], use_cache=False)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="Use this server of the model, and start none.")
    parser.add_argument(
        "--text", type=Path, default=TEXT / "evaluation.txt", help="Score this file."
    )
    parser.add_argument("--prompt", default="Why is the sky blue? Answer in one sentence.")
    parser.add_argument("--w4a4", action="store_true", help="Score FP4 activations too.")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL, clean_up_tokenization_spaces=False)

    def read(file):
        return torch.tensor(tokenizer.encode(file.read_text(encoding="utf-8")))

    if not options.text.is_file() or len(tokens := read(options.text)) < 2:
        parser.error(f"--text: {options.text} must be a file of at least two tokens")
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)

    with contextlib.ExitStack() as stack:
        if not (address := options.address):
            print("Starting a server, which quantises the experts", flush=True)
            address = stack.enter_context(serving("--model", MODEL, "--quantize"))
        model = from_pretrained(MODEL, address)
        print(f"Parameters here: {model.num_parameters():,} of {original.num_parameters():,}")
        print(f"Prompt: {options.prompt}\nReply: {reply(model, tokenizer, options.prompt)}")
        print(f"Perplexity on {len(tokens):,} tokens of {options.text.name}:")
        print(f"  bf16   {perplexity(original, tokens):.2f}", flush=True)
        print(f"  W4A16  {perplexity(model, tokens):.2f}", flush=True)

    if options.w4a4:  # This needs another server, since layers from --model are read-only.
        with serving("--activations=fp4") as address, Client(address) as client:
            upload_calibrated(
                original, read(TEXT / "calibration.txt"), client, checkpoint_digest(MODEL)
            )
            print(f"  W4A4   {perplexity(from_pretrained(MODEL, address), tokens):.2f}")


if __name__ == "__main__":
    main()
