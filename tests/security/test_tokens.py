"""Bearer tokens, on every method and transport."""

import contextlib
import re
import secrets
import shutil
import subprocess
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fp4serve_client import Client, Credentials, Error
from fp4serve_client._messages import uploads
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from fp4serve_server.errors import StartupError
from fp4serve_server.frontend.auth import Authenticator, Permission
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import (
    TRANSPORTS,
    Scrape,
    get,
    open_channel,
    probe,
    refused,
    serving,
    wait_until,
)
from tests.support.wire import knock

ENGINE, LOADER, BOTH, UNKNOWN = (secrets.token_hex(16) for _ in range(4))
SERVICE = pb.DESCRIPTOR.services_by_name["Fp4Service"]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
PATHS = [*(f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods), REFLECTION]


def token_flags(folder):
    (folder / "compute").write_text(f"# engines\n{ENGINE}\n\n{BOTH}\n")
    (folder / "weights").write_text(f"{LOADER}\n{BOTH}")
    return "--compute-tokens", str(folder / "compute"), "--weights-tokens", str(folder / "weights")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = token_flags(tmp_path_factory.mktemp("tokens"))
    with serving("cpu", *flags, "--log-level", "debug") as running:
        yield running
        seen = running.log() + get(running.metrics_url)[1]
        assert "UNAUTHENTICATED" in seen
        assert not [token for token in (ENGINE, LOADER, BOTH, UNKNOWN) if token[:16] in seen]


def holder(server, token, transport="auto"):
    return Client(server.address, transport=transport, credentials=Credentials(token=token))


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def status_before_any_message(server, path, metadata):
    """The request never comes, so it cannot have been decoded."""
    release = threading.Event()
    with open_channel(server) as channel:
        call = channel.stream_stream(path)(iter(lambda: release.wait(10), True), 5, metadata)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        release.set()
    return call.code().name


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.rpartition("/")[2])
def test_strangers_are_refused_before_their_first_message(server, path):
    wrong = [bearer(UNKNOWN), bearer(BOTH[:-1]), bearer(""), [("authorization", BOTH)], []]
    wrong += [[("authorization", f"Basic {BOTH}")]]
    assert {status_before_any_message(server, path, each) for each in wrong} == {"UNAUTHENTICATED"}


@pytest.mark.parametrize(
    ("token", "methods"),
    [(ENGINE, ["PutWeights", "DeleteWeights"]), (LOADER, ["GroupedGemm", "Moe", "Compute"])],
    ids=["engine", "loader"],
)
def test_one_right_does_not_give_the_other(server, token, methods):
    for method in methods:
        status = status_before_any_message(server, f"/{SERVICE.full_name}/{method}", bearer(token))
        assert status == "PERMISSION_DENIED"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_token_does_its_own_work(server, transport):
    a, w = random_rows(3, 32), random_nvfp4(8, 32)
    with holder(server, LOADER) as loader, holder(server, ENGINE, transport) as engine:
        stored = loader.put_weights("w", w)
        assert loader.list_weights() == engine.list_weights() == [stored]
        Product(a, w, [3]).check(engine.grouped_gemm(a, "w", [3]))
        with refused("PERMISSION_DENIED", "may not compute"):
            loader.grouped_gemm(a, "w", [3])
    with holder(server, None, transport) as stranger, refused("UNAUTHENTICATED", "Bearer TOKEN"):
        stranger.grouped_gemm(a, "w", [3])
    with holder(server, BOTH, transport) as both:
        Product(a, w, [3]).check(both.grouped_gemm(a, "w", [3]))
        both.delete_weights("w")


def test_the_socket_gives_a_region_only_for_a_key_from_info(server):
    with open_channel(server) as channel:
        info = Fp4ServiceStub(channel).Info
        key, none = (
            info(pb.InfoRequest(), metadata=bearer(token)).socket_key for token in (ENGINE, LOADER)
        )
    assert not none
    assert knock(server, key)[1]
    for wrong in (None, b"", key[1:], key[:-1], bytes([key[0] ^ 1]) + key[1:], ENGINE.encode()):
        greeting, descriptors = knock(server, wrong)
        assert (greeting.failure.code, greeting.instance, descriptors) == (16, "", [])


def test_health_needs_no_token(server):
    with open_channel(server) as channel:
        health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        replies = health.Check(request), next(health.Watch(request))
    assert [reply.status for reply in replies] == [health_pb2.HealthCheckResponse.SERVING] * 2
    assert probe(server, "/readyz") == 200


def test_tokens_are_replaced_without_a_restart_and_open_links_end(tmp_path):
    call, own = (random_rows(3, 32), random_nvfp4(8, 32), [3]), tmp_path / "own"
    own.write_text(ENGINE)

    def is_refused(client):
        try:
            client.grouped_gemm(*call)
        except Error as error:
            return error.code.name == "UNAUTHENTICATED"
        return False

    with serving("cpu", *token_flags(tmp_path)) as server:
        fixed = [holder(server, ENGINE, each) for each in TRANSPORTS]
        following = Credentials(token_file=own)
        renewed = [Client(server.address, transport=t, credentials=following) for t in TRANSPORTS]
        assert not any(map(is_refused, fixed + renewed))

        (tmp_path / "compute").write_text("too short")
        wait_until(lambda: "the tokens stay as they were" in server.log())
        assert not any(map(is_refused, fixed))
        assert "too short" not in server.log()

        (tmp_path / "weights").write_text("also short")  # which must not hold up the other file
        (tmp_path / "compute").write_text(UNKNOWN)
        wait_until(lambda: "the tokens have changed" in server.log())
        assert all(map(is_refused, fixed))
        own.write_text(UNKNOWN)
        for client in renewed:
            Product(*call).check(client.grouped_gemm(*call))

        (tmp_path / "compute").unlink()
        wait_until(lambda: all(map(is_refused, renewed)))
        assert is_refused(Client(server.address))


@pytest.mark.parametrize(
    ("files", "token", "rights"),
    [
        ([], None, {Permission.READ, Permission.COMPUTE, Permission.WEIGHTS}),
        ([Permission.COMPUTE], None, set()),
        ([Permission.COMPUTE], BOTH, {Permission.READ, Permission.COMPUTE}),
        ([Permission.WEIGHTS], None, {Permission.READ, Permission.COMPUTE}),
        ([Permission.WEIGHTS], BOTH, {Permission.READ, Permission.COMPUTE, Permission.WEIGHTS}),
    ],
    ids=["none", "compute, stranger", "compute, holder", "weights, stranger", "weights, holder"],
)
def test_the_rights_that_fewer_files_give(tmp_path, files, token, rights):
    (tmp_path / "tokens").write_text(BOTH)
    access = Authenticator(dict.fromkeys(files, tmp_path / "tokens"))
    digest = access.check(f"Bearer {token}", Permission.READ) if token else b""
    assert {right for right in Permission if access.allows(digest, right)} == rights


@pytest.mark.parametrize(
    "text", [f"\ufeff{BOTH}\r\n", f"  {BOTH}\t\n", f"#\r\n\r\n{BOTH}"], ids=len
)
def test_a_file_is_read_however_an_editor_saved_it(tmp_path, text):
    (tmp_path / "tokens").write_bytes(text.encode())
    assert Authenticator({Permission.COMPUTE: tmp_path / "tokens"}).check(
        f"bearer {BOTH}", Permission.COMPUTE
    )


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"# none\n", "holds no token"),
        (b"\nhunter2\n", "line 2 of"),
        (f"hunter2 {BOTH}".encode(), "line 1 of"),
        (BOTH.encode("utf-16"), "not UTF-8"),
    ],
    ids=["empty", "short", "two words", "UTF-16"],
)
def test_a_bad_file_is_named_and_not_quoted(tmp_path, data, said):
    (tmp_path / "tokens").write_bytes(data)
    with pytest.raises(StartupError, match=said) as caught:
        Authenticator({Permission.COMPUTE: tmp_path / "tokens"})
    assert str(tmp_path / "tokens") in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_credentials_do_not_show_their_token_and_come_from_the_environment(monkeypatch):
    assert BOTH not in repr(Credentials(token=BOTH))
    assert Credentials.from_environment() == Credentials()
    monkeypatch.setenv("FP4SERVE_CLIENT_TOKEN_FILE", "token")
    monkeypatch.setenv("FP4SERVE_CLIENT_TLS", "1")
    assert Credentials.from_environment() == Credentials(token_file="token", tls=True)
    monkeypatch.setenv("FP4SERVE_CLIENT_CA_FILE", "")
    with pytest.raises(ValueError, match="FP4SERVE_CLIENT_CA_FILE is empty"):
        Credentials.from_environment()


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [("TLS", "", "is empty"), ("CAFILE", "ca.pem", "did you mean FP4SERVE_CLIENT_CA_FILE")],
)
def test_a_mistaken_variable_never_turns_tls_off(name, value, said, monkeypatch):
    monkeypatch.setenv("FP4SERVE_CLIENT_SERVICE_HOST", "x")  # Kubernetes might set this.
    assert Credentials.from_environment() == Credentials()
    monkeypatch.setenv(f"FP4SERVE_CLIENT_{name}", value)
    with pytest.raises(ValueError, match=said):
        Credentials.from_environment()


def test_a_client_takes_the_environments_token_unless_it_is_given_credentials(
    server, tmp_path, monkeypatch
):
    (file := tmp_path / "token").write_text(BOTH)
    monkeypatch.setenv("FP4SERVE_CLIENT_TOKEN_FILE", str(file))
    with Client(server.address) as client:
        assert client.info().device_name == "CPU"
    with Client(server.address, credentials=Credentials()) as client, refused("UNAUTHENTICATED"):
        client.info()


def test_an_upload_that_has_begun_cannot_commit_once_its_token_is_revoked(tmp_path):
    def messages():
        *begun, commit = uploads.put_weights("w", random_nvfp4(8, 32), None)
        yield from begun
        wait_until(lambda: Scrape(server).total("admission_used", resource="uploads"))
        (tmp_path / "weights").write_text("")
        wait_until(lambda: "the tokens have changed" in server.log())
        yield commit

    with serving("cpu", *token_flags(tmp_path)) as server, open_channel(server) as channel:
        with refused("UNAVAILABLE", "revoked"):
            Fp4ServiceStub(channel).PutWeights(messages(), metadata=bearer(LOADER))
        assert holder(server, ENGINE).list_weights() == []


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_token_with_a_stray_byte_is_not_logged(server):
    """gRPC's own clients refuse to send one."""
    command = ["curl", "-si", "--noproxy", "*", "--http2-prior-knowledge", "-d", ""]
    for header in (b"content-type: application/grpc", b"te: trailers"):
        command += ["-H", header]
    command += ["-H", f"authorization: Bearer {UNKNOWN}".encode() + b"\xa0"]
    reply = subprocess.check_output([*command, f"http://{server.address}{PATHS[0]}"])
    wait_until(lambda: re.search(rb"x-request-id: (\S+)", reply)[1].decode() in server.log())
    assert UNKNOWN not in server.log()
