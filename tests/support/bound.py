"""Helpers for tests of bound layers."""

import contextlib
import functools
import os
import socket
import tempfile
from pathlib import Path

import torch

from fp4serve_client import Client
from fp4serve_client._messages import uploads
from fp4serve_client._transport.base import run
from fp4serve_client._transport.greeting import greet
from fp4serve_kernels import moe, prepare
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import framed
from fp4serve_proto.wire.mailbox import LAYOUT, PAGE_BYTES, ControlPage
from fp4serve_proto.wire.shared import HostMemory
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


class RawMailbox:
    """A mailbox with no client or relay, whose server has lane 1."""

    def __init__(self, server, areas):
        self.areas = areas
        with Client(server.address) as client:
            self.info = run(client._call(uploads.INFO, 10))
        cpu = torch.device("cpu")
        self.control, self.payloads = HostMemory(cpu, PAGE_BYTES), HostMemory(cpu, areas.nbytes)
        self.page = ControlPage(self.control)
        self.socket = socket.socket(socket.AF_UNIX)
        greet(self.socket, self.info.mailbox_path, self.info)

    def attach(self, descriptors=None, **changes):
        fields = self.areas._asdict() | {
            "layout": LAYOUT,
            "lane": 1,
            "memory_bytes": self.areas.nbytes,
        }
        message = framed(pb.Attach(**fields | changes).SerializeToString())
        own = [self.control.descriptor, self.payloads.descriptor]
        socket.send_fds(self.socket, [message], own if descriptors is None else descriptors)
        return self.response()

    def bind(self, **changes):
        fields = {"layer": "w4a4", "hidden_size": HIDDEN, "input_scale": 1, "parts": 1} | changes
        self.socket.sendall(framed(pb.Bindings(bindings=[fields]).SerializeToString()))

    def post(self, shape, is_whole=True, slot=2):
        self.page.shapes[slot] = shape
        self.page.on_host[slot] = self.page.sequences[slot] + is_whole
        self.page.sequences[slot] += 1

    def response(self):
        return pb.ComputeResponse.FromString(self.socket.recv(1 << 16)[4:])
