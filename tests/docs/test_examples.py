"""Runs the examples that need only Python and a shell. Each other tool's tests run its own."""

import re
import shlex

import pytest
import torch

from fp4serve_client import Client
from fp4serve_kernels import quantize
from tests.integrations.models import tiny_granite
from tests.support.certs import Authority
from tests.support.checkpoints import DATA, FIRST
from tests.support.first_steps import take_first_steps
from tests.support.manual import GRANITE, ROOT, example, examples
from tests.support.programs import needs
from tests.support.server import serving

pytestmark = pytest.mark.examples

QWEN = "/models/Qwen3-30B-A3B-NVFP4"
on_the_cpu = pytest.mark.parametrize("device", ["cpu"])


def names_at(address):
    with Client(address) as client:
        return {each.name: each.shape[0] for each in client.list_weights()}


@needs("curl")
def test_the_readme(terminal):
    _, serve = example("README.md", "fp4serve serve").splitlines()
    take_first_steps(terminal, serve)


@pytest.mark.cxx
def test_the_python_api(device):
    with serving(device) as server:
        program = "\n".join(examples("docs/python.md", "python"))
        assert "assert" in program
        exec(program.replace("127.0.0.1:50051", server.address), {})


def test_bound_layers(device):
    with serving(device) as server:
        program = example("docs/bound-layers.md", "client.bind")
        exec(program.replace("127.0.0.1:50051", server.address), {})


def test_transformers(terminal, device):
    terminal.swaps |= {QWEN: DATA / "mo_qwen3_w4a4", '"cuda"': f'"{device}"'}
    use = "import torch; print(*model(torch.tensor([[1, 2, 3]], device=model.device)).logits.shape)"
    with terminal.serving(example("docs/integrations.md", "fp4serve serve")):
        printed = terminal.python(example("docs/integrations.md", "from_pretrained") + use)
    assert printed.split()[:2] == ["1", "3"]


@on_the_cpu
def test_checkpoints_and_loading_a_server(terminal, deepseek):
    granite = tiny_granite().save(terminal.folder / "granite")
    terminal.swaps |= {"/models/DeepSeek-R1-FP4": deepseek, GRANITE: granite}
    terminal.swaps["--clients 8"] = "--clients 2 --seconds 0.1"
    inspect, part, quantised = example("docs/checkpoints.md", "fp4serve inspect").splitlines()
    assert "model.layers.{3-6}.mlp.experts" in terminal.run(inspect)
    with terminal.serving(part):
        assert list(names_at(terminal.address).values()) == [128] * 4
        assert "model.layers.3" in terminal.run(example("docs/cli.md", "--clients"))
    with terminal.serving(quantised):
        assert "model.layers.0.block_sparse_moe.experts" in names_at(terminal.address)


@on_the_cpu
def test_inspect_prints_what_the_page_shows(terminal):
    terminal.swaps["tests/data"] = DATA
    command, shown = example("docs/cli.md", "$ fp4serve inspect").split("\n", 1)
    assert terminal.run(command.removeprefix("$ ")) == shown


@on_the_cpu
def test_shards(terminal, deepseek):
    terminal.swaps |= {"/models/DeepSeek-V3-0324-NVFP4": deepseek, ":5006$n": ":0", ":846$n": ":0"}
    with terminal.serving(example("docs/deployment.md", "--shards"), 8) as addresses:
        assert all(len(names_at(address)) == 1 for address in addresses)
        assert list(names_at(addresses).values()) == [130] * 4


@on_the_cpu
def test_the_store(terminal):
    terminal.swaps["/var/lib/fp4serve"] = store = terminal.folder / "store"
    with (
        terminal.serving(example("docs/deployment.md", "--store")),
        Client(terminal.address) as client,
    ):
        client.put_weights("w", quantize(torch.randn(2, 16)))
    assert len(list(store.glob("w-*.safetensors"))) == 1


@on_the_cpu
def test_the_shared_memory_transport(terminal, short_folder):
    terminal.swaps["/run/fp4serve"], reports = short_folder, []
    with (
        terminal.serving(example("docs/operations.md", "--socket")),
        Client(terminal.address, on_report=reports.append) as client,
    ):
        client.gemm_batch([(quantize(torch.randn(2, 16)),) * 2])
    assert reports[0].transport == "shared"


@on_the_cpu
def test_tokens_and_tls(terminal):
    Authority(terminal.folder).issue("server")
    terminal.swaps |= dict.fromkeys(["0.0.0.0:50051", "gpu-7:50051"], terminal.address)
    with terminal.serving(example("docs/operations.md", "--tls-cert")):
        code = example("docs/operations.md", "Credentials") + "print(client.info().device)"
        assert terminal.python(code) == "cpu\n"


@on_the_cpu
def test_a_client_in_the_cluster(terminal):
    terminal.swaps["deepseek.inference.svc:50051"] = terminal.address
    terminal.swaps["DNS:deepseek.inference.svc"] = "IP:127.0.0.1"
    make_secrets = example("docs/deployment.md", "helm install").partition("kubectl")[0]
    flags = "--compute-tokens engines.txt --tls-cert tls.crt --tls-key tls.key"
    with terminal.serving(f"{make_secrets}fp4serve serve {flags}"):
        code = example("docs/deployment.md", "Credentials") + "print(client.info().device)"
        assert terminal.python(code) == "cpu\n"


@on_the_cpu
def test_docker_run_fits_the_image(terminal):
    """There is no Docker here, so a real server gets the container's arguments."""
    commands = example("docs/deployment.md", "docker run").replace("\\\n", "")
    build, run = map(shlex.split, commands.splitlines())
    *_, tag, context = build
    dockerfile = (ROOT / context / "Dockerfile").read_text()
    options, arguments = run[: run.index(tag)], run[run.index(tag) + 1 :]

    def given(option):
        return [options[i + 1].split(":") for i, word in enumerate(options) if word == option]

    assert f"EXPOSE {' '.join(inside for *_, inside in given('--publish'))}\n" in dockerfile
    (_, model, _), (_, cache), (_, store) = given("--volume")
    assert re.search(rf"FP4SERVE_CACHE_DIR={cache}\s", dockerfile)
    assert f"VOLUME {store}\n" in dockerfile
    state = re.search(r"XDG_STATE_HOME=(\S+)", dockerfile)[1]
    terminal.variables["XDG_STATE_HOME"] = f"{terminal.folder}{state}"
    terminal.swaps[model] = DATA / "mo_qwen3_w4a4"
    with terminal.serving(shlex.join(["fp4serve", *arguments])), Client(terminal.address) as client:
        assert names_at(terminal.address) == {FIRST: 4}
        client.put_weights("w", quantize(torch.randn(2, 16)))
    assert list((terminal.folder / store.lstrip("/")).rglob("w-*.safetensors"))


def test_bench(terminal, device):
    terminal.variables |= {"FP4SERVE_SHAPES": "G4", "COLUMNS": "160"}
    printed = terminal.run(example("docs/performance.md", "--only kernels"))
    assert ("Kernels on" in printed, "G4" in printed, "Calls" in printed) == (True, True, False)
    assert ("Kernels on CPU" in printed) == (device == "cpu")
