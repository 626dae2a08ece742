"""Takes servers away from engines, before they start and between two of their tokens."""

import pytest

from tests.integrations.vllm.drafts import deepseek, qwen
from tests.integrations.vllm.driver import MARKS, EngineError
from tests.support.fleet import addresses, calls_to, kill, servers, shard
from tests.support.server import free_address, wait_until

pytest.importorskip("transformers")
pytestmark = MARKS

IMPATIENT = {"FP4SERVE_WAIT_SECONDS": "5"}


def begin(engine):
    engine.add()
    engine.next_token()
    assert len(engine.next_token()["tokens"]) == 2


@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2}], ids=["one-rank", "tp"])
def test_killing_the_only_server_gives_an_error_and_no_token(options, start, device, tmp_path):
    folder = deepseek().save(tmp_path / "model")
    with servers(device, folder, []) as (server,):
        engine = start(folder, server.address, IMPATIENT, **options)
        begin(engine)
        kill(server)
        with pytest.raises(EngineError, match=f"model.layers.1.mlp.experts.*{server.address}"):
            engine.next_token()


def test_a_failure_in_an_earlier_pipeline_stage_stops_the_engine(start, device, tmp_path):
    """vLLM hears only from the last stage, whose own server stays up."""
    folder = qwen().save(tmp_path / "model")
    with servers(device, folder, *(shard(n, by="layers") for n in range(2))) as both:
        engine = start(folder, ",".join(addresses(both)), IMPATIENT, pipeline_parallel_size=2)
        begin(engine)
        kill(both[0])
        with pytest.raises(EngineError, match="NaN"):
            engine.next_token()
    assert "model.layers.0.mlp.experts" in engine.log().partition("Traceback")[2]


def test_with_a_replica_generation_goes_on_unchanged(start, check, device, tmp_path):
    folder = deepseek().save(tmp_path / "model")
    with servers(device, folder, [], []) as replicas:
        engine = start(folder, ",".join(addresses(replicas)))
        undisturbed = engine.generate()
        begin(engine)
        spare, busy = sorted(replicas, key=calls_to)
        calls = calls_to(spare)
        kill(busy)
        assert engine.finish() == undisturbed
        assert calls_to(spare) == calls + 4
    check(undisturbed, deepseek())


def test_an_engine_waits_for_a_server_to_start_and_to_restart(launch, check, device, tmp_path):
    folder, address = deepseek().save(tmp_path / "model"), free_address()
    flags = ["--listen", address]
    engine = launch(address, FP4SERVE_WAIT_SECONDS="200")
    engine.send("start", model=folder, enforce_eager=True)
    said = f"waiting up to 200 s (FP4SERVE_WAIT_SECONDS) for the server at {address}"
    wait_until(lambda: said in engine.log(), 180)
    with servers(device, folder, flags) as (server,):
        engine.receive()
        undisturbed = engine.generate()
        begin(engine)
        kill(server)
    engine.send("next_token")
    said = f"{address}, which has not answered a call to model.layers.1.mlp.experts"
    wait_until(lambda: said in engine.log())
    with servers(device, folder, flags):
        engine.receive()
        assert engine.finish() == undisturbed
    check(undisturbed, deepseek())


def test_an_engine_gives_up_on_a_server_that_never_starts(start, tmp_path):
    address = free_address()
    with pytest.raises(EngineError, match=f"UNAVAILABLE.*{address}"):
        start(deepseek().save(tmp_path / "model"), address, {"FP4SERVE_WAIT_SECONDS": "1"})
