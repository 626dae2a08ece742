"""A checkpoint's digests cover every byte of its experts, and nothing else."""

import logging
import os
import shutil
import time

import pytest
import torch

from fp4serve_client import Client
from fp4serve_proto.checkpoints import hashing
from fp4serve_proto.checkpoints.identity import Scheme
from fp4serve_proto.checkpoints.reader.errors import CheckpointError
from fp4serve_proto.checkpoints.reader.files import CheckpointFiles
from fp4serve_server.cli.local import LocalServer
from fp4serve_server.limits import Limits
from fp4serve_server.models.loader import WeightLoader
from fp4serve_server.models.model import load_model
from tests.support.checkpoints import DATA, FIRST, SECOND, Checkpoint, by_layer, plan_of, refusal
from tests.support.server import Scrape, events

TWO_LAYERS = "mo_qwen3_w4a16_odd"


def identity(folder):
    (files := CheckpointFiles(str(folder))).names()
    return files.identity


def flip(tensor, byte):
    tensor.view(-1).view(torch.uint8)[byte] ^= 1


@pytest.mark.parametrize("name", [TWO_LAYERS, "mo_gptoss_w4a4"])
def test_one_bit_anywhere_in_a_layer_changes_its_digest_alone(name, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_PIECE_BYTES", 1000)
    checkpoint = Checkpoint.copy_of(name)
    original = identity(DATA / name)
    seen = [(original.digest, original.layer_digest(SECOND))]
    for key, tensor in checkpoint.tensors.items():
        for byte in (0, tensor.nbytes // 2, -1) if key.startswith(SECOND) else ():
            flip(tensor, byte)
            changed = identity(checkpoint.save(tmp_path))
            seen.append((changed.digest, changed.layer_digest(SECOND)))
            assert changed.layer_digest(FIRST) == original.layer_digest(FIRST)
    assert len({model for model, _ in seen}) == len({layer for _, layer in seen}) == len(seen) > 24


def test_the_same_bytes_in_other_places_give_another_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_PIECE_BYTES", 80)  # It is one row.
    checkpoint, one, two = (
        Checkpoint.copy_of(TWO_LAYERS),
        *(f"{FIRST}.{n}.up_proj.weight" for n in (0, 1)),
    )
    tensors, seen = checkpoint.tensors, [identity(DATA / TWO_LAYERS).digest]
    for change in (
        {one: tensors[two], two: tensors[one]},
        {one: tensors[one].flip(0)},
        {one: tensors[one].view(40, -1)},
        {one: tensors[one].view(torch.int8)},
    ):
        seen.append(identity(Checkpoint(tensors | change).save(tmp_path)).digest)
    assert len(set(seen)) == 5


def test_other_files_and_other_tensors_give_the_same_digests(tmp_path):
    checkpoint, original = Checkpoint.copy_of(TWO_LAYERS), identity(DATA / TWO_LAYERS)
    checkpoint.drop("self_attn")
    flip(checkpoint.tensors["model.layers.0.mlp.gate.weight"], 0)
    spread = identity(checkpoint.save(tmp_path, lambda name: f"{len(name) % 3}.safetensors"))
    assert len(spread.files_of[FIRST]) == 3
    assert spread.digest == original.digest
    assert spread.layer_digest(FIRST) == original.layer_digest(FIRST)


def test_digests_never_change_since_uploads_are_labelled_with_them():
    known = identity(DATA / "mo_gptoss_w4a4")
    assert known.digest == known.whole_digest() == "xxh3:95a3db69d4a5c43a0a81f3a3e7deb367"
    assert known.whole_digest(Scheme.HUB) == "hub:d00d4b1f8c933893a40ae2069fdb59b6"


def test_a_whole_digest_leaves_out_no_file(tmp_path):
    folder = Checkpoint.copy_of(TWO_LAYERS).save(tmp_path, by_layer)
    (folder / by_layer(SECOND)).unlink()
    with pytest.raises(OSError, match=by_layer(SECOND)):
        identity(folder).whole_digest()


@pytest.fixture
def hashed(tmp_path, monkeypatch, caplog):
    """Cache even a tiny, new file. Return a function that gives a digest, and if it was hashed."""
    monkeypatch.setenv("FP4SERVE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(hashing, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(hashing, "_SETTLED_SECONDS", 0)
    caplog.set_level(logging.INFO)

    def digest(folder):
        caplog.clear()
        return identity(folder).digest, "hashing the experts" in caplog.text

    return digest


def test_a_file_is_hashed_once_until_it_is_replaced_even_with_its_old_time(hashed, tmp_path):
    checkpoint = Checkpoint.copy_of(TWO_LAYERS)
    file = checkpoint.save(tmp_path / "model") / "model.safetensors"
    (digest, first), second = hashed(file.parent), hashed(file.parent)
    assert (first, second) == (True, (digest, False))

    flip(checkpoint.tensors[f"{SECOND}.5.up_proj.weight"], -1)
    other, before = checkpoint.save(tmp_path / "other"), file.stat()
    time.sleep(0.02)  # The kernel's clock for files is coarse.
    file.write_bytes((other / file.name).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashed(file.parent) == (hashed(other)[0], True) != (digest, True)


def test_a_file_that_was_just_written_is_not_cached(hashed, tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "_SETTLED_SECONDS", 60)
    hashed(Checkpoint.copy_of(TWO_LAYERS).save(tmp_path / "model"))
    assert not (tmp_path / "cache").exists()


def test_a_broken_cache_costs_only_time(hashed, tmp_path):
    right = hashed(DATA / TWO_LAYERS)
    (entry,) = (tmp_path / "cache/digests").iterdir()
    for damaged in (entry.read_bytes()[:-9], b"", b"[1]", b"\xff"):
        entry.write_bytes(damaged)
        assert hashed(DATA / TWO_LAYERS) == right
    shutil.rmtree(entry.parent)
    entry.parent.touch()
    assert hashed(DATA / TWO_LAYERS) == right


def test_a_file_that_changes_during_the_load_is_refused(tmp_path):
    checkpoint = Checkpoint.copy_of(TWO_LAYERS)
    plan = plan_of(checkpoint.save(tmp_path))
    assert plan.files.identity.digest
    time.sleep(0.02)
    flip(checkpoint.tensors[f"{SECOND}.5.up_proj.weight"], -1)
    checkpoint.save(tmp_path)
    limits = Limits(workspace_bytes=1 << 20, batch_bytes=1 << 20)
    with pytest.raises(CheckpointError, match=r"model\.safetensors changed while it was being"):
        load_model(plan, WeightLoader(torch.device("cpu")), limits)


def test_a_revision_is_not_ignored_for_a_folder():
    assert "--revision is for a Hugging Face id" in refusal(DATA / TWO_LAYERS, revision="v2")


def test_the_server_shows_its_model_in_info_the_log_and_a_metric(tmp_path):
    folder = shutil.copytree(DATA / TWO_LAYERS, tmp_path / os.fsdecode(b"caf\xc3\xa9"))
    expected = {"model": "café", "revision": "", "digest": identity(folder).digest}
    with (
        LocalServer("cpu", None, "--model", f"{folder}/", "--log-format", "json") as server,
        Client(server.address) as client,
    ):
        model = client.info().model
        assert [model.name, model.revision, model.digest] == list(expected.values())
        assert [(each.model, each.digest) for each in client.list_weights()] == [
            (model, identity(folder).layer_digest(layer)) for layer in (FIRST, SECOND)
        ]
        assert Scrape(server).total("model_info", **expected) == 1
        (event,) = events(server, "the model is identified")
        assert (event["model"], event["digest"]) == ("café", model.digest)
