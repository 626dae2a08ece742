"""`serve --model`, as a process."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from fp4serve_client import Client
from fp4serve_kernels.runtime import has_fp4_tensor_cores, resolve_device
from tests.support.checkpoints import DATA, PRODUCED, SECOND, expected_layers, tokens_for
from tests.support.fleet import servers
from tests.support.layers import LayerOutput, random_routing
from tests.support.server import refused

# This runs the command as if the disk were slow.
SLOW_SERVE = """
import sys, time
from fp4serve_server import cli
from fp4serve_proto.checkpoints.reader.safetensors_file import StoredTensor

def read(self, read=StoredTensor.read):
    print("reading", flush=True)
    time.sleep(0.2)
    return read(self)

StoredTensor.read = read
cli.main()
"""


@pytest.mark.parametrize("name", PRODUCED)
def test_each_checkpoint_is_served_with_each_format_of_activations(device, name):
    expected = expected_layers(name)
    formats = {"16bit": "auto"} if "w4a16" in name else {"fp4": "fp4", "16bit": "16bit"}
    if "fp4" in formats and not has_fp4_tensor_cores(resolve_device(device)):
        formats["16bit"] = "auto"
    with servers(device, name, *(["--activations", flag] for flag in formats.values())) as started:
        for activations, server in zip(formats, started, strict=True):
            assert f"{activations} activations (" in server.log()
            with Client(server.address) as client:
                listed = {each.name: each.layer.activations for each in client.list_weights()}
                assert listed == dict.fromkeys(expected, activations)
                for prefix, layer in expected.items():
                    inputs = tokens_for(layer), *random_routing(64, layer.up.shape[0], 2)
                    right = LayerOutput(layer, *inputs, activations)
                    right.check(client.moe(prefix, *inputs), f"{prefix}, {activations}")


def test_a_part_of_a_model_is_served_and_cannot_be_changed(device):
    whole = expected_layers("mo_gptoss_w4a4")[SECOND]
    flags = ["--layers", "1,5-7", "--experts", "1-2"]
    with servers(device, "mo_gptoss_w4a4", flags) as (server,), Client(server.address) as client:
        assert "skipping model.layers.0.mlp.experts: not in --layers" in server.log()
        with refused("FAILED_PRECONDITION", "read-only"):
            client.put_weights(SECOND, whole)
        with refused("FAILED_PRECONDITION", "read-only"):
            client.delete_weights(SECOND)
        assert [each.name for each in client.list_weights()] == [SECOND]

        x, ids, weights = tokens_for(whole), *random_routing(64, 2, 2, first=1)
        LayerOutput(whole, x, ids, weights).check(client.moe(SECOND, x, ids, weights))
        for outside in (0, 3):
            with refused("INVALID_ARGUMENT", f"is {outside}"):
                client.moe(SECOND, x, torch.full_like(ids, outside), weights)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_a_signal_stops_a_load_within_a_layer(number):
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]  # A script's & starts it this way.
    command += [sys.executable, "-c", SLOW_SERVE, "serve", "--device", "cpu"]
    command += ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    environment = os.environ | {"FP4SERVE_MODEL": str(DATA / "ct_dsv3_w4a4")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            assert "reading" in process.stdout.readline()
            process.send_signal(number)
            later, log = process.stdout.read(), process.stderr.read()
            assert process.wait() == 128 + number
        finally:
            process.kill()
    assert later.count("reading") < 48  # The layer has 96 tensors.
    assert "Traceback" not in log
