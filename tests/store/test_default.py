"""The store that a server has without being asked, and what it does if that cannot be written."""

import contextlib
import os
import shutil
import socket
import stat
import threading
from pathlib import Path

import pytest

from fp4serve_client._messages import uploads
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from fp4serve_server.address import Address
from fp4serve_server.cli.local import LocalServer
from fp4serve_server.errors import StartupError
from fp4serve_server.models.store import location
from fp4serve_server.models.store.folder import file_name, open_store
from fp4serve_server.status import RequestError
from tests.support.checkpoints import DATA, FIRST
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4
from tests.support.server import events, fp4serve, free_address, open_channel, refused
from tests.support.stored import catalogue, check_served

MODEL = ("--model", str(DATA / "mo_qwen3_w4a4"))
REMEDY = ("the store cannot be written", "--store", "--no-store")
# Root ignores permissions unless it gives up its capabilities.
AS_A_PLAIN_USER = """
import ctypes
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)()) == 0
"""


@contextlib.contextmanager
def by_default(*flags, **variables):
    """A server with the default store, which LocalServer would turn off, and a client of it."""
    variables = {"FP4SERVE_NO_STORE": "false"} | variables
    with (
        LocalServer("cpu", None, "--log-format", "json", *flags, **variables) as server,
        server.client() as client,
    ):
        yield server, client


def folder_of(server):
    (event,) = events(server, "the store is loaded")
    return Path(event["folder"])


def names(client):
    return [each.name for each in client.list_weights()]


def test_an_upload_outlives_a_kill_at_its_own_address_only(state_folder):
    w = random_nvfp4(8, 32)
    with by_default() as (server, client):  # on port 0
        folder, port = folder_of(server), Address.parse(server.address).port
        assert not state_folder.exists()
        client.put_weights("w", w)
        with by_default() as (_, neighbour):
            assert names(neighbour) == []
        server.process.kill()
    assert folder.is_relative_to(state_folder / "fp4serve")
    assert list(state_folder.rglob("*.safetensors")) == [folder / file_name("w")]
    assert list(folder.parent.iterdir()) == [folder]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with by_default("--listen", f"localhost:{port}") as (_, client):
        check_served(client, "w", w, None)


def test_no_store_overrides_the_variable_and_touches_nothing(state_folder, folder):
    shutil.copytree(DATA / "store_v1", folder)
    with by_default("--no-store", FP4SERVE_STORE=str(folder)) as (_, client):
        client.put_weights("w", random_nvfp4(8, 32))
        assert names(client) == ["w"]
    assert sorted(os.listdir(folder)) == sorted(os.listdir(DATA / "store_v1"))  # noqa: PTH208
    assert not state_folder.exists()


def test_a_store_and_no_store_are_an_error():
    command = ("serve", "--listen", "nowhere")  # so that it stops in any case
    done = fp4serve(*command, "--store", "x", "--no-store", COLUMNS="200")
    assert "--store and --no-store are both given" in done.stderr
    done = fp4serve(*command, FP4SERVE_STORE="x", FP4SERVE_NO_STORE="1", COLUMNS="200")
    assert "FP4SERVE_STORE and FP4SERVE_NO_STORE are both given" in done.stderr


def test_a_local_server_leaves_nothing_even_if_it_is_killed(state_folder):
    with LocalServer("cpu") as server, server.client() as client:
        client.put_weights("w", random_nvfp4(8, 32))
        server.process.kill()
    assert not state_folder.exists()


@pytest.fixture(scope="module")
def folder_outside_any_test():
    return location.default_folder(Address("127.0.0.1", 1))


def test_no_test_reaches_the_users_state_folder_or_anothers(
    folder_outside_any_test, tmp_path_factory
):
    ours = location.default_folder(Address("127.0.0.1", 1))
    assert ours != folder_outside_any_test
    for each in (ours, folder_outside_any_test):
        assert each.is_relative_to(tmp_path_factory.getbasetemp())


def test_a_read_only_store_is_served_and_refuses_changes_until_it_is_mended(
    started, folder, monkeypatch, tmp_path
):
    def header_alone():
        yield next(uploads.put_weights("w", w, None))
        finished.wait(30)

    run_in_children(monkeypatch, tmp_path, AS_A_PLAIN_USER)
    shutil.copytree(DATA / "store_v1", folder).chmod(0o555)
    w, finished = random_nvfp4(8, 32), threading.Event()
    with started("cpu", *MODEL) as (server, client), open_channel(server) as channel:
        assert events(server, "uploads will be refused")
        with refused("FAILED_PRECONDITION", "Permission denied", str(folder), *REMEDY):
            Fp4ServiceStub(channel).PutWeights(header_alone(), timeout=10)
        finished.set()
        with refused("FAILED_PRECONDITION", *REMEDY):
            client.delete_weights("matrix")
        assert names(client) == sorted([FIRST, *catalogue()])
        check_served(client, "matrix", *catalogue()["matrix"])

        folder.chmod(0o755)
        client.put_weights("w", w)
        assert (folder / file_name("w")).exists()
        folder.chmod(0o555)
        finished.clear()
        with refused("FAILED_PRECONDITION", *REMEDY):
            Fp4ServiceStub(channel).PutWeights(header_alone(), timeout=10)
        finished.set()
    folder.chmod(0o755)


@pytest.mark.parametrize("cause", ["Permission denied", "no home. Set XDG_STATE_HOME"])
def test_without_a_state_folder_the_model_is_served(cause, monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_STATE_HOME")
    if "no home" in cause:
        monkeypatch.delenv("HOME", raising=False)
        run_in_children(monkeypatch, tmp_path, "import pwd; pwd.getpwuid = {}.__getitem__")
    else:
        (home := tmp_path / "home").mkdir(0o555)
        monkeypatch.setenv("HOME", str(home))
        run_in_children(monkeypatch, tmp_path, AS_A_PLAIN_USER)
    monkeypatch.chdir(tmp_path)
    with by_default(*MODEL) as (_, client):
        with refused("FAILED_PRECONDITION", cause, *REMEDY):
            client.put_weights("w", random_nvfp4(8, 32))
        assert names(client) == [FIRST]
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (MODEL, "was loaded by --model"),
        (("--max-resident-bytes", "10"), "--max-resident-bytes"),
        (("--activations", "fp4"), "input_scale"),
    ],
    ids=["name", "room", "activations"],
)
def test_an_upload_that_stops_a_start_is_kept_and_has_a_remedy(flags, cause):
    listen = ("--listen", free_address())
    with by_default(*listen) as (server, client):
        client.put_weights(FIRST, catalogue()["defaults"][0])
        path = folder_of(server) / file_name(FIRST)
    before = path.read_bytes()
    with pytest.raises(StartupError) as caught, by_default(*listen, *flags):
        pass
    for fragment in (cause, path.name, f"store {path.parent}", "move that file", "--no-store"):
        assert fragment in str(caught.value)
    assert path.read_bytes() == before


def test_of_two_servers_that_start_before_a_folder_exists_only_one_writes(folder):
    with open_store(folder, is_lazy=True) as second:
        with open_store(folder, is_lazy=True) as first:
            first.check_writable()
            shutil.copytree(DATA / "store_v1", folder, dirs_exist_ok=True)
            with pytest.raises(RequestError, match="another server has it"):
                second.check_writable()
        with pytest.raises(RequestError, match="Restart the server"):
            second.delete("matrix")
    assert (folder / file_name("matrix")).exists()


def test_spellings_of_an_address_share_a_folder_and_other_addresses_do_not(dns):
    def folders(*texts):
        return {location.default_folder(Address.parse(text)) for text in texts}

    dns["gpu.test"] = dns["GPU.test"] = ["192.0.2.1"]  # Nothing is bound or dialled.
    groups = [
        folders("127.0.0.1:1", "localhost:1", "127.1:01"),
        folders("127.0.0.1:2"),
        folders("127.0.0.2:1"),
        folders("[::1]:1", "[0:0::1]:1"),
        folders("0.0.0.0:1", "[::]:1", "0:1"),
        folders("gpu.test:1", "GPU.test:1"),
    ]
    assert [len(each) for each in groups] == [1] * len(groups)
    assert len(set.union(*groups)) == len(groups)
    dns["gpu.test"] = ["192.0.2.2"]
    assert folders("gpu.test:1") == groups[-1]


@pytest.mark.parametrize("value", ["", "relative"])
def test_the_state_folder_is_under_home_unless_its_variable_is_absolute(
    value, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_STATE_HOME", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    found = location.default_folder(Address("127.0.0.1", 1))
    assert found.is_relative_to(tmp_path / ".local/state/fp4serve")


@pytest.mark.parametrize(
    ("kind", "container", "count"),
    [("nfs4", "", 2), ("lustre", "", 2), ("ext4", "", 1), ("nfs4", "oci", 1)],
)
def test_the_host_name_counts_only_on_a_shared_file_system_outside_a_container(
    kind, container, count, monkeypatch, tmp_path
):
    device, mounts = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    mounts.write_text(
        "22 1 999:9 / / rw shared:1 - xfs /dev/sda rw\n"
        f"36 22 {os.major(device)}:{os.minor(device)} / /home rw shared:2 - {kind} home rw\n"
    )
    monkeypatch.setattr(location, "_MOUNTS", mounts)
    monkeypatch.setattr(location, "_CONTAINER_FILES", ())
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("container", container)
    folders = set()
    for host in ("gpu-1", "gpu-2"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        folders.add(location.default_folder(Address("127.0.0.1", 1)))
    assert len(folders) == count
