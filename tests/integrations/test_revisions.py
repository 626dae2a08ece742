"""Servers and models that get their checkpoint from a hub, through its real client."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from fp4serve_client import Client
from fp4serve_proto.checkpoints import hashing
from fp4serve_server.cli.local import LocalServer
from tests.integrations.models import Draft
from tests.support.checkpoints import FIRST, SECOND, expected_layers, plan_of, refusal, tokens_for
from tests.support.fleet import addresses
from tests.support.hub import REPO, Hub
from tests.support.layers import LayerOutput, random_routing
from tests.support.server import Scrape, fp4serve, refused

pytest.importorskip("transformers")

from fp4serve_client.integrations.transformers import checkpoint_digest

MODEL = "mo_qwen3_w4a16_odd"
EXPERT_FILES = {"0.safetensors", "1.safetensors"}
LOAD = """if 1:
    import json, sys
    from fp4serve_client.integrations.transformers import from_pretrained

    for path, address, options in json.loads(sys.argv[1]):
        try:
            print(type(from_pretrained(path, address, **options)).__name__)
        except ValueError as error:
            print(error)
"""


def file_of(key):
    return f"{key.split('.')[2] if '.experts.' in key else 'rest'}.safetensors"


@pytest.fixture
def hub(tmp_path):
    """The tag v1 has the model. In main and readme, one bit of its last expert differs."""
    draft = Draft.of(MODEL)
    with Hub(tmp_path) as running:
        running.old = running.push(draft.save(tmp_path / "v1", file_of), "v1")
        draft.tensors[f"{SECOND}.5.down_proj.weight"][-1, -1] ^= 1
        running.new = running.push(draft.save(tmp_path / "main", file_of), "main")
        (tmp_path / "main/README.md").write_text("This commit changes no weights.")
        running.push(tmp_path / "main", "readme")
        yield running


@pytest.fixture
def start(hub, monkeypatch):
    for name, value in hub.variables("server").items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(LocalServer("cpu", None, *map(str, flags)))


def load(hub, *attempts):
    """Return the model's class, or the refusal, for each path, address and options."""
    command = [sys.executable, "-c", LOAD, json.dumps(attempts, default=str)]
    variables = os.environ | hub.variables("engine")
    return subprocess.check_output(command, env=variables, text=True).splitlines()


def download(hub, name, **options):
    """Do what `hf download --local-dir` does."""
    options["local_dir"] = str(hub.folder / name)
    program = f"import huggingface_hub as h; h.snapshot_download({REPO!r}, **{options!r})"
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | hub.variables("cli"), check=True
    )
    return hub.folder / name


def model_of(server):
    with Client(server.address) as client:
        return client.info().model


def test_a_revision_is_served_and_compared_without_downloading_experts(hub, start):
    server = start("--model", REPO, "--revision", "v1")
    model = model_of(server)
    assert (model.name, model.revision, model.digest[:4]) == (REPO, hub.old, "hub:")
    assert Scrape(server).total("model_info", model=REPO, revision=hub.old) == 1

    hub.downloads.clear()
    assert load(hub, (REPO, server.address, {"revision": "v1"})) == ["Qwen3MoeForCausalLM"]
    assert "rest.safetensors" in hub.downloads
    assert not EXPERT_FILES & set(hub.downloads)

    newest, copy = load(hub, (REPO, server.address, {}), (hub.folder / "v1", server.address, {}))
    assert (
        f"{SECOND} on the server at {server.address} is from {REPO} at revision {hub.old}" in newest
    )
    assert f"the model is {REPO} at revision {hub.new}" in newest
    assert copy == "Qwen3MoeForCausalLM"


def test_files_are_hashed_only_once_their_times_cast_doubt_on_the_hubs_digests(
    hub, start, monkeypatch
):
    hub.after_request = lambda: time.sleep(0.02)  # The kernel's clock for files is coarse.
    server, folder = start("--model", REPO), download(hub, "downloaded")
    (snapshot,) = hub.folder.glob("server/*/snapshots/*")
    hashed, read_entries = [], hashing.read_entries
    monkeypatch.setattr(hashing, "read_entries", lambda it: hashed.append(it) or read_entries(it))

    def describe(path):
        identity = plan_of(path).files.identity
        return identity.revision, identity.digest, identity.layer_digest(SECOND)

    with Client(server.address) as client:
        expected = hub.new, client.info().model.digest, client.list_weights()[1].digest
    (link := hub.folder / "current").symlink_to(snapshot)
    assert [describe(each) for each in (snapshot, link, folder)] == [expected] * 3

    time.sleep(1.5)
    later = model_of(start("--model", REPO, "--revision", "readme")).revision
    assert describe(snapshot.with_name(later)) == (hub.refs["readme"], *expected[1:])
    assert not hashed

    touched = [snapshot / "1.safetensors", folder / "1.safetensors"]
    for path in touched:
        path.chmod(0o444)
    assert (describe(snapshot), describe(folder), hashed) == (expected, expected, touched)
    assert describe(shutil.copytree(folder, hub.folder / "copy")) == expected


def test_a_folder_on_the_server_is_compared_with_an_id_in_the_engine(hub, start):
    address = start("--model", hub.folder / "v1").address
    same, other = load(hub, (REPO, address, {"revision": hub.old}), (REPO, address, {}))
    assert same == "Qwen3MoeForCausalLM"
    assert "is from v1 (digest xxh3:" in other


def test_a_push_during_a_load_changes_nothing(hub, start):
    """Each load resolves main to the old commit, and from then on main is the new one."""
    hub.after_request = lambda: hub.refs.update(main=hub.new if hub.downloads else hub.old)
    hub.refs["main"] = hub.old
    server = start("--model", REPO)
    assert (model_of(server).revision, hub.refs["main"]) == (hub.old, hub.new)
    hub.downloads.clear()
    hub.refs["main"] = hub.old
    assert load(hub, (REPO, server.address, {})) == ["Qwen3MoeForCausalLM"]
    for user in ("server", "engine"):
        assert [each.name for each in hub.folder.glob(f"{user}/*/snapshots/*")] == [hub.old]


def test_shards_from_the_hub_and_from_folders_are_compared(hub, start):
    def shard(ordinal, *model):
        return start("--shards", 2, "--ordinal", ordinal, "--model", *model)

    def part(ordinal, revision):
        wanted = {"revision": revision, "allow_patterns": ["*.json", f"{ordinal}.safetensors"]}
        return shard(ordinal, download(hub, f"{revision}-{ordinal}", **wanted))

    by_id = shard(0, REPO, "--revision", "v1")
    assert "1.safetensors" not in hub.downloads
    without_first = shutil.copytree(hub.folder / "v1", hub.folder / "copy")
    (without_first / "0.safetensors").unlink()
    first, second, newer = part(0, "v1"), part(1, "v1"), part(1, "main")
    layer = expected_layers(MODEL)[SECOND]
    inputs = tokens_for(layer), *random_routing(64, 6, 2)
    copied = shard(1, hub.folder / "v1")
    for pair in ([by_id, second], [first, second], [by_id, second, copied]):
        with Client(addresses(pair)) as client:
            LayerOutput(layer, *inputs).check(client.moe(SECOND, *inputs))
    for pair, said in [
        ([by_id, newer], f"different checkpoints: they differ in {SECOND}"),
        ([first, newer], "from one commit"),
        ([by_id, shard(1, without_first)], "only some have the hub's digests"),
    ]:
        with Client(addresses(pair)) as client, refused("FAILED_PRECONDITION", said):
            client.moe(SECOND, *inputs)


@pytest.mark.parametrize("where", ["folder", "blob", "link"])
def test_a_download_has_the_hubs_digest_until_a_file_is_replaced(where, hub, start):
    model = download(hub, "downloaded") if where == "folder" else REPO
    new, old = (model_of(start("--model", *each)) for each in ([model], [REPO, "--revision", "v1"]))
    assert (new.revision, old.revision) == (hub.new, hub.old)

    folder = model if where == "folder" else next(hub.folder.glob(f"server/*/snapshots/{hub.new}"))
    file = folder / "1.safetensors"
    before = file.stat()
    if where == "link":
        file.unlink()
    file.write_bytes((hub.folder / "v1/1.safetensors").read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = model_of(start("--model", model))
    assert (changed.revision, changed.digest) == ("", old.digest) != ("", new.digest)


def test_neither_a_new_commit_nor_a_copy_vouches_for_an_edited_blob(hub, start):
    start("--model", REPO)
    (file,) = hub.folder.glob("server/*/snapshots/*/1.safetensors")
    time.sleep(1.5)
    file.write_bytes((hub.folder / "v1/1.safetensors").read_bytes())
    time.sleep(1.5)
    edited, old = (model_of(start("--model", REPO, "--revision", it)) for it in ("readme", "v1"))
    assert (edited.revision, edited.digest) == ("", old.digest)

    repo = file.parents[2]
    (copy := hub.folder / repo.name).mkdir()
    subprocess.run(["cp", "-r", repo / "blobs", repo / "snapshots", copy], check=True)
    copied = plan_of(copy / "snapshots" / hub.new).identity
    assert (copied.revision, copied.digest) == ("", old.digest)


def test_a_link_to_another_commits_blob_is_not_taken_for_this_ones(hub, start):
    old = model_of(start("--model", REPO, "--revision", "v1"))
    start("--model", REPO)
    source, link = (next(hub.folder.glob(f"server/*/*/{it}/1.*")) for it in (hub.old, hub.new))
    link.unlink()
    link.symlink_to(source.readlink())
    mixed = model_of(start("--model", REPO))
    assert (mixed.revision, mixed.digest) == ("", old.digest)


def test_a_half_updated_folder_is_refused_and_a_deleted_file_proves_nothing(hub):
    folder = download(hub, "downloaded", revision="v1")
    download(hub, "downloaded", allow_patterns=["0.safetensors"])
    said = refusal(folder)
    assert f"0.safetensors is from {hub.new}, and 1.safetensors is from {hub.old}" in said

    (folder / "1.safetensors").unlink()
    identity = plan_of(folder, layers=[range(1)]).identity
    assert (identity.revision, list(identity.known_layers())) == (hub.new, [FIRST])


def test_a_checkpoint_in_a_subfolder_of_a_download_has_the_hubs_digest(hub):
    files = hub.commits[hub.new]
    files |= {f"nvfp4/{name}": data for name, data in files.items()}
    folder = download(hub, "downloaded")
    top, inner = (plan_of(each).identity for each in (folder, folder / "nvfp4"))
    assert (inner.revision, inner.digest) == (hub.new, top.digest)


@pytest.mark.parametrize("how", ["copy the records", "link to another file"])
def test_a_download_record_does_not_vouch_for_older_files(how, hub, start):
    folder = download(hub, "downloaded")
    time.sleep(1.5)
    if how == "copy the records":
        shutil.copytree(folder / ".cache", (folder := hub.folder / "v1") / ".cache")
    else:
        (folder / "1.safetensors").unlink()
        (folder / "1.safetensors").symlink_to(hub.folder / "v1/1.safetensors")
    (said,) = load(hub, (REPO, start("--model", folder).address, {}))
    assert "whose files for that layer differ" in said


def test_one_label_serves_engines_with_an_id_and_with_a_folder(hub, start):
    server = start()
    with Client(server.address) as client:
        for name, layer in expected_layers(MODEL).items():
            client.put_weights(name, layer, revision=checkpoint_digest(hub.folder / "v1"))
    attempts = (REPO, server.address, {"revision": "v1"}), (hub.folder / "v1", server.address, {})
    assert load(hub, *attempts) == ["Qwen3MoeForCausalLM"] * 2


def test_an_unknown_revision_is_named(hub):
    done = fp4serve("inspect", REPO, "--revision", "v3", **hub.variables("server"))
    assert done.returncode == 1
    assert f"{REPO} at revision v3" in done.stdout
