"""Hugging Face ids, and paths that only look like them."""

import shutil
import sys

import pytest

from tests.support import granite
from tests.support.checkpoints import (
    DATA,
    FIRST,
    INDEX,
    SECOND,
    Checkpoint,
    by_layer,
    dense,
    distance,
    load,
    refusal,
    same_weights,
)

REPO, REVISION = "owner/tiny", "0123abcd"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Fake the hub's client. Return the folder to publish in, and the one fetched into."""
    client = pytest.importorskip("huggingface_hub")
    published, fetched = tmp_path / "published", tmp_path / REVISION

    def snapshot_download(repo, *, revision, allow_patterns):
        if repo != REPO:
            raise OSError("404 Client Error.\n\nA long explanation.")
        fetched.mkdir(exist_ok=True)
        for file in allow_patterns:
            if (published / file).exists():
                shutil.copy(published / file, fetched)
        return str(fetched)

    def hf_hub_download(repo, file, *, revision):
        assert (repo, revision) == (REPO, REVISION)
        return shutil.copy(published / file, fetched)

    monkeypatch.setattr(client, "snapshot_download", snapshot_download)
    monkeypatch.setattr(client, "hf_hub_download", hf_hub_download)
    monkeypatch.chdir(tmp_path)
    return published, fetched


def test_only_the_shards_of_the_chosen_layers_are_fetched(hub):
    published, fetched = hub
    Checkpoint.copy_of("mo_gptoss_w4a4").save(published, by_layer)
    layer = load(REPO, layers=[range(1, 2)])[SECOND]
    assert same_weights(layer, load(DATA / "mo_gptoss_w4a4")[SECOND])
    files = {"config.json", "hf_quant_config.json", INDEX, by_layer(SECOND)}
    assert {path.name for path in fetched.iterdir()} == files

    (published / by_layer(FIRST)).unlink()
    assert f"cannot fetch {by_layer(FIRST)} of {REPO}" in refusal(REPO)


def test_a_model_in_one_file(hub):
    Checkpoint.copy_of("ct_qwen3_w4a4").save(hub[0])
    assert list(load(REPO)) == [FIRST]


def test_unquantised_shards_are_not_fetched_only_to_be_skipped(hub):
    published, fetched = hub
    checkpoint = Checkpoint.copy_of("mo_qwen3_w4a16_odd")
    checkpoint.drop("_scale")
    checkpoint.tensors = {name: tensor.bfloat16() for name, tensor in checkpoint.tensors.items()}
    checkpoint.save(published, by_layer)
    assert "--quantize" in refusal(REPO)
    assert not list(fetched.glob("*.safetensors"))


def test_a_missing_model_or_extra(hub, tmp_path, monkeypatch):
    said = refusal("owner/typo")
    assert f"there is no folder {tmp_path}/owner/typo, and Hugging Face gave no model" in said
    assert said.endswith("404 Client Error.")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface-hub" in refusal(REPO)


@pytest.mark.parametrize(
    "path", ["", "tiny", "./tiny", "/no/such", "~/no-such", "a/b/c", "a/b.safetensors", "models/x"]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, path):
    (tmp_path / "models").mkdir()
    assert refusal(path).startswith(f"{path!r} does not exist")


@pytest.mark.pretrained
def test_granite_by_its_id(pytestconfig):
    try:
        _, first = granite.quantised("input_linear")
    except OSError as error:
        if "pretrained" in pytestconfig.option.markexpr:  # The test was asked for by name.
            raise
        pytest.skip(f"cannot download {granite.GRANITE}: {error}")
    layers = load(granite.GRANITE, quantize=True, layers=[range(12, 13)], experts=range(2))
    layer = layers["model.layers.12.block_sparse_moe.experts"]
    for w, original in zip((layer.gate, layer.up), first.chunk(2), strict=True):
        assert distance(dense(w)[0], original) < 0.1  # NVFP4's error is 9.5% here.


def test_a_download_is_logged_unless_the_file_is_there(hub, caplog):
    shutil.copytree(DATA / "mo_qwen3_w4a4", hub[0])
    with caplog.at_level("INFO"):
        for _ in range(2):
            load(REPO)
    assert caplog.messages == [f"downloading model.safetensors of {REPO}"]
