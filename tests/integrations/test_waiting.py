"""An engine waits for a server that is starting or restarting, and its log says so."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.integrations.models import DATA, logits
from tests.support.fleet import kill, servers, shard
from tests.support.server import free_address, refused, wait_until

pytest.importorskip("transformers")

from fp4serve_client.integrations.transformers import from_pretrained

MODEL = "mo_qwen3_w4a16_odd"


def test_a_model_waits_for_each_shard_and_then_for_a_restart(caplog):
    first, second = where = free_address(), free_address()
    flags = [[*shard(index), "--listen", address] for index, address in enumerate(where)]
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(from_pretrained, DATA / MODEL, where)
        wait_until(lambda: f"(FP4SERVE_WAIT_SECONDS) for the server at {first}" in caplog.text)
        with servers("cpu", MODEL, flags[0]):
            time.sleep(1.5)
            assert not loading.done()
            with servers("cpu", MODEL, flags[1]) as (server,):
                expected = logits(model := loading.result())
                kill(server)
            running = pool.submit(logits, model)
            wait_until(lambda: f"{second}, which has not answered a call to model." in caplog.text)
            with servers("cpu", MODEL, flags[1]):
                assert torch.equal(running.result(), expected)


def test_the_wait_ends_with_the_cause(monkeypatch):
    monkeypatch.setenv("FP4SERVE_WAIT_SECONDS", "1.5")
    where, began = free_address(), time.monotonic()
    with refused("UNAVAILABLE", where):
        from_pretrained(DATA / MODEL, where)
    assert 1.5 < time.monotonic() - began < 30
    with servers("cpu", MODEL, ["--listen", where]):
        model = from_pretrained(DATA / MODEL, where)
    with refused("UNAVAILABLE", where):
        logits(model)


@pytest.mark.parametrize("text", ["", "0", "-1", "nan", "inf", "10m"])
def test_a_bad_setting_is_named(text, monkeypatch):
    monkeypatch.setenv("FP4SERVE_WAIT_SECONDS", text)
    with pytest.raises(ValueError, match=f"FP4SERVE_WAIT_SECONDS is '{text}'"):
        from_pretrained(DATA / MODEL, free_address())
