"""Helpers for tests of bound layers."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import torch

from fp4serve_client import Client
from fp4serve_kernels import moe, prepare
from tests.support.fleet import servers
from tests.support.layers import format_of, random_call, random_layer

EXPERTS, HIDDEN = 8, 272  # A row then ends in the middle of a warp.
# With one order of summation, padding and merging change no bits.
INVARIANT = ("--batch-invariant",)


@functools.cache
def layers():
    """These are the same in every process."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return {
            "plain": random_layer(EXPERTS, HIDDEN, 64, biases=True),
            "other": random_layer(EXPERTS, HIDDEN, 32, activation="relu2"),
            "w4a4": random_layer(EXPERTS, HIDDEN, 64, fp4=True),
            "llama": random_layer(EXPERTS, HIDDEN, 64, fp4=True, router_weight_on_input=True),
        }


@functools.cache
def _prepared(name, device):
    layer = layers()[name]
    activations = format_of(layer.input_scale is not None)
    return prepare(layer, device=device, activations=activations, batch_invariant=True)


def in_process(name, x, ids, weights):
    return moe(_prepared(name, x.device), x, ids, weights)


def padded_call(tokens, device, top_k=2, dtype=torch.bfloat16):
    """Some slots are padding, and so are some whole tokens, whose values are then NaN."""
    x, ids, weights = random_call(tokens, layers()["plain"], top_k)
    is_padding = torch.rand(tokens) < 0.2
    ids[(torch.rand(ids.shape) < 0.1) | is_padding[:, None]] = -1
    x[is_padding] = torch.nan
    return x.to(device, dtype), ids.to(device), weights.to(device)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def upload(address, *names):
    with Client(address) as client:
        for name in names:
            client.put_weights(name, layers()[name])


@contextlib.contextmanager
def local_servers(device, model, *flag_lists):
    """Start servers that each have a socket, and keep the flags that would restart each one."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            [
                *each,
                *INVARIANT,
                "--socket",
                f"{folder}/{index}",
                "--store",
                f"{folder}/{index}.store",
            ]
            for index, each in enumerate(flag_lists)
        ]
        with servers(device, model, *flags) as started:
            for server, own in zip(started, flags, strict=True):
                server.flags = [*own, "--listen", server.address]
            yield started
            for server in started:
                assert "Traceback" not in server.log(), server.log()


def relays(parent=None):
    """Return the pids of a process's relays."""
    wanted = f"fp4serve_client._relay\0{parent or os.getpid()}\0".encode()
    found = set()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if path.read_bytes().endswith(wanted):
                found.add(int(path.parent.name))
    return found
