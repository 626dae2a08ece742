"""`--store`, through restarts, damage and full disks."""

import dataclasses
import hashlib
import json
import re
import resource
import shutil
import stat
import subprocess

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from fp4serve_kernels import MoELayer
from fp4serve_server.errors import StartupError
from fp4serve_server.models.loader import Origin
from fp4serve_server.models.store import format
from fp4serve_server.models.store.folder import file_name
from tests.support.checkpoints import DATA
from tests.support.inputs import random_nvfp4
from tests.support.layers import LayerOutput, random_call
from tests.support.server import Scrape, events, refused
from tests.support.stored import catalogue, check_served

SIXTEEN_BIT = ("--activations", "16bit")


def put_all(client):
    return [client.put_weights(name, w, bias=bias) for name, (w, bias) in catalogue().items()]


def check_all(client):
    """Expect 16-bit activations, which every layer of the catalogue can take."""
    for name, (held, bias) in catalogue().items():
        if isinstance(held, MoELayer):
            held = dataclasses.replace(held, input_scale=None, down_input_scale=None)
        check_served(client, name, held, bias)


def test_uploads_replacements_and_deletions_outlive_a_kill(started, device):
    with started(device, *SIXTEEN_BIT) as (server, client):
        for name in ("matrix", "deleted"):
            client.put_weights(name, random_nvfp4(8, 32))
        acknowledged = sorted(put_all(client), key=lambda each: each.name)
        client.delete_weights("deleted")
        server.process.kill()
    with started(device, *SIXTEEN_BIT) as (_, client):
        assert client.list_weights() == acknowledged
        check_all(client)


def test_a_store_of_format_version_1_opens_whole_and_stays_as_it_is(started, folder, device):
    shutil.copytree(DATA / "store_v1", folder)
    with started(device, *SIXTEEN_BIT) as (_, client):
        restored = client.list_weights()
        assert [each.name for each in restored] == sorted(catalogue())
        check_all(client)
        for path in (DATA / "store_v1").iterdir():
            assert (folder / path.name).read_bytes() == path.read_bytes()
        assert sorted(put_all(client), key=lambda each: each.name) == restored


def test_input_scales_are_kept_by_a_server_that_does_not_use_them(started, folder, device):
    layer, _ = catalogue()["model.layers.1"]
    folder.mkdir()
    shutil.copy(DATA / "store_v1" / file_name("model.layers.1"), folder)
    with started(device, *SIXTEEN_BIT) as (_, client):
        client.put_weights("new", layer)
    with started(device, "--activations", "fp4") as (_, client):
        for name in ("model.layers.1", "new"):
            call = random_call(20, layer, 1)
            LayerOutput(layer, *call, "fp4").check(client.moe(name, *call), name)


@pytest.mark.parametrize("path", sorted((DATA / "store_v1").glob("*")), ids=lambda p: p.name[:14])
def test_the_manual_is_enough_to_check_a_file(path):
    with safe_open(path, "pt") as file:
        metadata, entries = file.metadata(), {}
        for key in file.keys():  # noqa: SIM118
            view, data = file.get_slice(key), file.get_tensor(key).reshape(-1).view(torch.uint8)
            digest = hashlib.sha256(data.numpy()).hexdigest()
            entries[key] = [view.get_dtype(), view.get_shape(), digest]
    stated = metadata.pop("sha256")
    text = json.dumps([metadata, entries], sort_keys=True, separators=(",", ":"))
    assert hashlib.sha256(text.encode()).hexdigest() == stated
    assert path.stem.endswith(hashlib.sha256(metadata["name"].encode()).hexdigest()[:32])


def test_damaged_files_are_named_and_kept_and_the_rest_load(started, folder):
    def newer(path):
        save_file({"w": torch.zeros(1)}, path, {"fp4serve_store": "2"})

    def edit(change):
        return lambda path: path.write_bytes(change(path.read_bytes()))

    harm = {
        "flipped": (edit(lambda data: data[:-1] + bytes([data[-1] ^ 1])), "checksum"),
        "relabelled": (edit(lambda data: data.replace(b'"pt"', b'"tp"')), "checksum"),
        "cut": (edit(lambda data: data[:-9]), ""),
        "emptied": (edit(lambda data: b""), ""),
        "newer": (newer, "format version '2'"),
        "swapped": (lambda path: shutil.copy(folder / file_name("good"), path), "holds 'good'"),
    }
    w = random_nvfp4(8, 32)
    with started() as (_, client):
        good, *_ = [client.put_weights(name, w) for name in ("good", *harm)]
    for name, (damage, _) in harm.items():
        damage(folder / file_name(name))

    with started() as (server, client):
        assert client.list_weights() == [good]
        check_served(client, "good", w, None)
        said = {each["file"]: each["error"] for each in events(server, "a stored file is skipped")}
        assert len(said) == Scrape(server).total("store_skipped_files") == len(harm)
        for name, (_, cause) in harm.items():
            assert cause in said[str(folder / file_name(name))]
            assert (folder / file_name(name)).exists()

        client.put_weights("cut", w)
        client.delete_weights("flipped")
        assert not (folder / file_name("flipped")).exists()
        assert Scrape(server).total("store_skipped_files") == len(harm) - 2


def test_two_servers_cannot_share_a_store(started, folder):
    with started() as (_, client):
        (folder / "lock").unlink()  # as if it were stale
        with pytest.raises(StartupError, match=f"{folder}: another server has it"), started():
            pass
        client.put_weights("w", random_nvfp4(8, 32))
    with started() as (_, client):
        assert len(client.list_weights()) == 1


def test_a_name_is_never_a_path(started, folder, tmp_path):
    names = ["..", ".", "../outside", f"{tmp_path}/absolute", "a/b", "a\\b", "a-b", "A/B", "lock"]
    names += ["upload.partial", "-rf", " ", "é" * 256, "\U0001f600" * 256, "é", "e\u0301"]
    with started() as (_, client):
        put = [client.put_weights(name, random_nvfp4(8, 32)) for name in names]
    assert list(tmp_path.iterdir()) == [folder]
    files = [path for path in folder.iterdir() if path.name != "lock"]
    assert len(files) == len(names)
    assert all(re.fullmatch(r"\w[\w-]*\.safetensors", path.name, re.ASCII) for path in files)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *files)} == {0o700, 0o600}
    with started() as (_, client):
        assert client.list_weights() == sorted(put, key=lambda each: each.name)


@pytest.fixture(params=["a full disk", "a limit on files"])
def run_out_of_room(request, folder):
    """Lets a server write 1 MiB."""
    if request.param == "a limit on files":
        yield lambda server: resource.prlimit(
            server.process.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)
        )
        return
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield lambda server: None
    subprocess.run(["umount", folder], check=True)


def test_without_room_the_old_version_stays_whole(started, folder, run_out_of_room):
    old = random_nvfp4(512, 512)
    with started() as (server, client):
        run_out_of_room(server)
        kept = client.put_weights("w", old)
        with refused("RESOURCE_EXHAUSTED", "the store cannot be written") as caught:
            client.put_weights("w", random_nvfp4(2048, 2048))
        assert caught.value.retry_after is None
        assert client.list_weights() == [kept]
        assert {path.name for path in folder.iterdir()} == {"lock", file_name("w")}
        other = client.put_weights("x", old)
    with started() as (_, client):
        assert client.list_weights() == [kept, other]
        check_served(client, "w", old, None)


def test_a_start_is_refused_rather_than_leave_out_good_weights(started, folder):
    shutil.copytree(DATA / "store_v1", folder)
    with (
        pytest.raises(StartupError, match=r"cannot serve .*safetensors.*--max-resident-bytes"),
        started("cpu", "--max-resident-bytes", "1000"),
    ):
        pass
    assert len(list(folder.glob("*.safetensors"))) == len(catalogue())


def test_a_store_that_is_a_file(started, folder):
    folder.write_text("mine")
    with started() as (_, client), refused("FAILED_PRECONDITION", "Not a directory", str(folder)):
        client.put_weights("w", random_nvfp4(8, 32))
    assert folder.read_text() == "mine"


def test_a_model_counts_as_resident_and_never_hides_stored_weights(started):
    model = ("--model", str(DATA / "mo_qwen3_w4a4"))
    with (
        pytest.raises(StartupError, match=r"the model's layers take .* --max-resident-bytes"),
        started("cpu", *model, "--max-resident-bytes", "1000"),
    ):
        pass
    with started() as (_, client):
        client.put_weights("model.layers.0.mlp.experts", random_nvfp4(8, 32))
    with pytest.raises(StartupError, match="was loaded by --model"), started("cpu", *model):
        pass


def test_the_labels_of_a_stored_piece_are_read():
    (path,) = (DATA / "store_v1_labelled").iterdir()
    name, (layer, origin) = format.read(path)
    assert (name, layer.first_expert) == ("model.layers.0", 6)
    assert origin == Origin(revision="step-1200", digest="0123abcd", total_experts=8, servers=4)
