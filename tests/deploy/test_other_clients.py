"""grpcurl and the Node example, which share no code with our client, against a real server."""

import base64
import json
import os
import shutil
import subprocess

import pytest
import torch

from fp4serve_kernels import MoELayer, NVFP4Tensor
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, identity, random_call, random_layer
from tests.support.manual import ROOT, example
from tests.support.programs import needs
from tests.support.reference import Product
from tests.support.server import serving

pytestmark = pytest.mark.deploy

PAGE = (ROOT / "docs/protocol.md").read_text()
FROM_PROTO = ("-import-path", "proto", "-proto", "fp4serve_proto/v1/fp4serve.proto")
TOKEN = "a-token-for-other-clients"
needs_node = pytest.mark.skipif(
    not (shutil.which("node") and "NODE_PATH" in os.environ),
    reason="needs node on PATH, and @grpc/grpc-js in NODE_PATH",
)


def run(*command, given=""):
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    done = subprocess.run(
        command, input=given, capture_output=True, text=True, cwd=ROOT, env=direct, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def text_of(tensor):
    return base64.b64encode(tensor.contiguous().view(torch.uint8).numpy().tobytes()).decode()


def message(x):
    if isinstance(x, NVFP4Tensor):
        scales = {"scales": text_of(x.scales)}
        scales["global_scales"] = torch.as_tensor(x.global_scale).flatten().tolist()
        return {"dtype": "DTYPE_NVFP4", "shape": list(x.shape), "data": text_of(x.data)} | scales
    dtype = str(x.dtype).replace("torch.", "dtype_").upper()
    return {"dtype": dtype, "shape": list(x.shape), "data": text_of(x)}


def tensor_of(out):
    dtype = getattr(torch, out["dtype"].removeprefix("DTYPE_").lower())
    flat = torch.frombuffer(bytearray(base64.b64decode(out["data"])), dtype=dtype)
    return flat.view([int(size) for size in out["shape"]])


class Grpcurl:
    def __init__(self, address, *flags):
        self._command = ["grpcurl", "-plaintext", "-H", f"authorization: Bearer {TOKEN}", *flags]
        self._command += ["-max-msg-sz", "67108864", "-d", "@", address]

    def call(self, method, *requests):
        given = "\n".join(map(json.dumps, requests))
        return json.loads(run(*self._command, f"fp4serve.v1.Fp4Service/{method}", given=given))

    def put(self, name, kind, content):
        roles = [content[role] for role in ("gate", "up", "down") if role in content]
        tensors = [tensor for weights in roles or [content] for tensor in weights.values()]
        parts = [each.pop(key) for each in tensors for key in ("data", "scales") if key in each]
        header = {"header": {"name": name, kind: content}}
        self.call("PutWeights", header, *({"chunk": part} for part in parts), {"commit": {}})


class Node:
    def __init__(self, address):
        self._command = ["node", "tests/deploy/relay.js", address, TOKEN]

    def call(self, method, request):
        return json.loads(run(*self._command, given=json.dumps(["call", method, request])))

    def put(self, name, kind, content):
        run(*self._command, given=json.dumps([f"put{kind.title()}", name, content]))


@pytest.fixture(scope="module")
def guarded(request, tmp_path_factory):
    tokens = tmp_path_factory.mktemp("tokens") / "tokens.txt"
    tokens.write_text(TOKEN)
    flags = ["--compute-tokens", str(tokens), "--weights-tokens", str(tokens)]
    with serving("cpu", *flags, "--activations", getattr(request, "param", "auto")) as server:
        yield server


@pytest.fixture(
    params=[
        pytest.param((Grpcurl, *FROM_PROTO), id="grpcurl-proto", marks=needs("grpcurl")),
        pytest.param((Grpcurl,), id="grpcurl-reflection", marks=needs("grpcurl")),
        pytest.param((Node,), id="node", marks=needs_node),
    ]
)
def client(request, guarded):
    kind, *flags = request.param
    return kind(guarded.address, *flags)


@pytest.fixture
def name(request):
    return request.node.name


def test_a_grouped_gemm(client, name):
    w, bias, sizes = random_nvfp4(3, 24, 64), torch.randn(3, 24), [4, 0, 3]
    client.put(name, "weights", {"matrices": message(w), "bias": message(bias)})
    inputs = [random_rows(7, 64, kind) for kind in (FP4, torch.bfloat16, torch.float16)]
    problems = [{"a": message(a), "group_sizes": sizes, "weights_name": name} for a in inputs]
    results = client.call("GroupedGemm", {"problems": problems})["results"]
    for a, result in zip(inputs, results, strict=True):
        Product(a, w, sizes, bias).check(tensor_of(result["out"]))


def test_an_upload_of_several_chunks_and_a_reply_over_4_mib(client, name):
    a, w, sizes = random_rows(80, 256), random_nvfp4(2, 16384, 256), [50, 30]
    client.put(name, "weights", {"matrices": message(w)})
    problem = {"a": message(a), "group_sizes": sizes, "weights_name": name}
    reply = client.call("GroupedGemm", {"problems": [problem | {"out_dtype": "DTYPE_FLOAT32"}]})
    out = tensor_of(reply["results"][0]["out"])
    assert out.nbytes > 4 << 20
    Product(a, w, sizes).check(out)


@pytest.mark.parametrize(("guarded", "fp4"), [("auto", False), ("fp4", True)], indirect=["guarded"])
def test_a_layer(client, name, fp4):
    layer = random_layer(4, 64, 32, fp4=fp4, biases=True)
    content = {"activation": "swiglu"}
    for role in ("gate", "up", "down"):
        parts = {"matrices": getattr(layer, role), "bias": getattr(layer, f"{role}_bias")}
        content[role] = {key: message(part) for key, part in parts.items()}
    if fp4:
        content["input_scales"] = layer.input_scale.tolist()
        content["down_input_scales"] = layer.down_input_scale.tolist()
    client.put(name, "layer", content)

    call = random_call(20, layer)
    tensors = dict(zip(("x", "topk_ids", "topk_weights"), map(message, call), strict=True))
    reply = client.call("Moe", {"layer": name} | tensors)
    assert reply["activations"] == ("fp4" if fp4 else "16bit")
    LayerOutput(layer, *call).check(tensor_of(reply["result"]["out"]))


@pytest.fixture(scope="module")
def as_written():
    """Runs a command of the page, with only its address changed."""
    with serving("cpu") as server:

        def output(command):
            assert "127.0.0.1:50051" in command
            return run("sh", "-c", command.replace("127.0.0.1:50051", server.address))

        yield output


@needs("grpcurl")
def test_the_pages_grpcurl_commands(as_written):
    assert json.loads(as_written(example("docs/protocol.md", "/Info")))["device"] == "cpu"
    out = json.loads(as_written(example("docs/protocol.md", "/GroupedGemm")))["results"][0]["out"]
    a = torch.tensor([[0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2])
    w = torch.tensor([[0.5] * 16, [-1] * 16])
    assert torch.equal(tensor_of(out), a @ w.T)
    first, second = tensor_of(out)[0].tolist()
    assert f"is `{out['data']}`, the float32 values {first:g} and {second:g}." in PAGE


@needs_node
def test_the_pages_node_command(as_written):
    lines = map(str.split, as_written(example("docs/protocol.md", "example.js")).splitlines())
    printed = {method: torch.tensor(json.loads(rows)) for method, rows in lines}
    ones = identity().data[0]
    codes = torch.stack([ones, ones.roll(-1, 0) | ones.roll(-1, 0) << 2])  # with the sign bit
    w = NVFP4Tensor(codes, torch.ones(2, 16, 1), torch.tensor([2.0, 1.0]))
    x = torch.outer(torch.arange(1, 4), torch.arange(-8, 8) / 8).bfloat16()
    Product(x, w, [2, 1]).check(printed["GroupedGemm"])
    ids = torch.tensor([[0, 1], [1, 0], [1, -1]])
    weights = torch.tensor([[0.75, 0.25], [0.5, 0.5], [1, 0]])
    LayerOutput(MoELayer(gate=w, up=w, down=w), x, ids, weights).check(printed["Moe"])
