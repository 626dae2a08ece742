"""Real servers, started from the pods that the real controller makes of the chart."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4serve_client import Client, Credentials
from tests.support.certs import Authority
from tests.support.checkpoints import FIRST, SECOND, expected_layers
from tests.support.cluster import needs_cluster
from tests.support.fleet import upload
from tests.support.helm import MODEL
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.kubelet import running
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.reference import Product
from tests.support.server import refused

pytestmark = [pytest.mark.deploy, needs_cluster]

CHECKPOINT = "mo_qwen3_w4a16_odd"  # two layers of six experts
OPEN = {"model": MODEL | {"path": CHECKPOINT}, "tokens": {}, "allowUnauthenticated": True}
ENGINE, LOADER = "the-token-of-an-engine", "the-token-of-a-loader"


@contextlib.contextmanager
def servers_of(space, count, claims=None):
    pods, secrets = space.pods(count).values(), space.all("secrets")
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            starts = [running(pod, secrets, claims) for pod in pods]
            started = pool.map(stack.enter_context, starts)
        yield list(started)


def held_by(server):
    with Client(server.address) as client:
        return {
            each.name: range(each.layer.first_expert, each.layer.first_expert + each.shape[0])
            for each in client.list_weights()
        }


def check_every_layer(servers, credentials=None):
    with Client([server.address for server in servers], credentials=credentials) as client:
        for name, layer in expected_layers(CHECKPOINT).items():
            call = random_call(32, layer)
            LayerOutput(layer, *call).check(client.moe(name, *call))


def test_shards_by_experts_with_replicas(space):
    space.install(**OPEN, shards=2, replicas=2, shardBy="experts")
    low, high = (dict.fromkeys((FIRST, SECOND), run) for run in (range(3), range(3, 6)))
    with servers_of(space, 4) as servers:
        assert list(map(held_by, servers)) == [low, high, low, high]
        check_every_layer(servers)


def test_shards_by_layers(space):
    space.install(**OPEN, shards=2, shardBy="layers")
    with servers_of(space, 2) as servers:
        assert list(map(held_by, servers)) == [{FIRST: range(6)}, {SECOND: range(6)}]
        check_every_layer(servers)
        with servers[0].client() as client, refused("FAILED_PRECONDITION", "mount a volume"):
            client.put_weights("w", random_nvfp4(8, 32))


def test_shards_with_mutual_tls_and_tokens(space, tmp_path):
    authority, host = Authority(tmp_path), f"moe.{space.name}.svc"
    certificate, key = authority.issue("server", f"DNS:{host}")
    space.kubectl("create", "secret", "tls", "ours", "--cert", certificate, "--key", key)
    space.kubectl(
        "create", "secret", "generic", "ca", f"--from-file=ca.crt={authority.certificate}"
    )
    space.create("Secret", "tokens", stringData={"compute": ENGINE})
    space.install(model=OPEN["model"], shards=2, tls={"secret": "ours", "clientCaSecret": "ca"})

    identity = dict(zip(("cert_file", "key_file"), authority.issue("client"), strict=True))
    right = Credentials(token=ENGINE, ca_file=authority.certificate, server_name=host, **identity)
    with servers_of(space, 2) as servers:
        check_every_layer(servers, right)
        for code, wrong in [
            ("UNAUTHENTICATED", dataclasses.replace(right, token=LOADER)),
            ("UNAVAILABLE", dataclasses.replace(right, cert_file=None, key_file=None)),
            ("UNAVAILABLE", Credentials(token=ENGINE)),
        ]:
            with refused(code), Client(servers[0].address, credentials=wrong) as client:
                client.info()


def test_one_server_with_no_model_takes_uploads(space, tmp_path):
    space.create("Secret", "both", stringData={"engines": ENGINE, "loaders": LOADER})
    space.install(tokens={"secret": "both", "computeKey": "engines", "weightsKey": "loaders"})
    a, w = random_rows(3, 32), random_nvfp4(8, 32)
    with (
        servers_of(space, 1, tmp_path) as (server,),
        Client(server.address, credentials=Credentials(token=ENGINE)) as engine,
        Client(server.address, credentials=Credentials(token=LOADER)) as loader,
    ):
        with refused("PERMISSION_DENIED"):
            engine.put_weights("w", w)
        loader.put_weights("w", w)
        Product(a, w, [3]).check(engine.grouped_gemm(a, "w", [3]))


def test_each_pod_has_its_own_uploads_when_it_is_replaced(space, tmp_path):
    space.install(tokens={}, allowUnauthenticated=True, shards=2)
    with servers_of(space, 2, tmp_path) as servers:
        for index, server in enumerate(servers):
            upload(server, "layer", random_layer(2, 32, 16, first_expert=2 * index))
    space.kubectl("delete", "pods", "--all", "--force", "--wait=false")
    with servers_of(space, 2, tmp_path) as servers:
        assert list(map(held_by, servers)) == [{"layer": range(2)}, {"layer": range(2, 4)}]
