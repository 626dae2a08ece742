"""Calls from a mailbox go through the one engine, and the server trusts nothing in a mailbox."""

import contextlib
import fcntl
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp4serve_client import Client, Credentials
from fp4serve_client._messages import uploads
from fp4serve_client._transport.base import run
from fp4serve_client._transport.greeting import greet
from fp4serve_proto.wire.mailbox import SLOTS, Areas, Shape
from tests.support.bound import (
    EXPERTS,
    HIDDEN,
    INVARIANT,
    RawMailbox,
    captured,
    in_process,
    layers,
    padded_call,
    upload,
)
from tests.support.injection import run_in_children
from tests.support.server import PATIENT, Scrape, refused, serving, wait_until

AREAS = Areas(8192, 4096, 2)


@pytest.fixture(scope="module")
def server(device):
    with serving(device, *INVARIANT, "--activations", "fp4") as started:
        upload(started.address, "w4a4")
        yield started


def increase(server, before, name, **labels):
    return Scrape(server).total(name, **labels) - before.total(name, **labels)


def test_calls_are_timed_and_their_experts_and_clipping_are_counted(server, device):
    calls = [padded_call(tokens, device) for tokens in (1, 7, 16, 16, 16, 16, 16)]
    calls[-1][0][0], calls[-1][1][0] = 1000, 0  # Every block of this token is clipped.
    before, experts_before = Scrape(server), Scrape(server, "/experts")
    with Client(server.address) as client:
        experts = client.bind("w4a4", max_tokens=16, device=device)
        for call in calls:
            experts(*call).cpu()

    def more(name, **labels):
        return increase(server, before, name, **labels)

    wait_until(lambda: more("batch_rows_sum", operation="moe") == 88)
    assert more("requests_total", operation="moe", status="OK") == len(calls)
    kernel = more("stage_duration_seconds_sum", operation="moe", stage="kernel")
    assert 1e-6 * len(calls) < kernel <= more("request_duration_seconds_sum", operation="moe") < 5
    assert more("clipped_blocks_total", input="x") == HIDDEN // 16
    assert more("quantized_blocks_total", input="x") == 88 * HIDDEN // 16
    ids = torch.cat([ids.flatten() for _, ids, _ in calls])
    after = Scrape(server, "/experts")
    for expert in range(EXPERTS):
        old, new = (
            it.total("expert_tokens_total", expert=str(expert)) for it in (experts_before, after)
        )
        assert new - old == (ids == expert).sum()


def test_a_call_that_recurs_is_counted_each_time_and_sees_a_replacement(server, device):
    """On a GPU, all but the first few are launched by standing orders."""
    before = Scrape(server)
    with Client(server.address) as client:
        client.put_weights("recurring", layers()["w4a4"])
        experts, slots = client.bind("recurring", max_tokens=16, device=device), 0
        for _ in range(40):
            x, ids, _ = call = padded_call(3, device)
            x[0], ids[0] = 1000, 0
            slots += int((ids >= 0).sum())
            assert torch.equal(experts(*call), in_process("w4a4", *call))
        wait_until(lambda: Scrape(server).total("layer_slots_total", layer="recurring") == slots)
        assert increase(server, before, "requests_total", operation="moe", status="OK") == 40
        assert increase(server, before, "clipped_blocks_total", input="x") == 40 * HIDDEN // 16
        client.put_weights("recurring", layers()["llama"])
        assert experts(*call).isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["auto", "host"])
def test_callers_in_step_share_standing_orders_and_one_may_leave(memory, monkeypatch, tmp_path):
    planted = """if 1:
        import os
        from fp4serve_server.engine.engine import Engine
        def submit(*arguments, real=Engine.submit, **options):
            os.write(2, b"submitted\\n")
            return real(*arguments, **options)
        Engine.submit = submit
    """
    run_in_children(monkeypatch, tmp_path, planted)
    names, steps = ("llama", "w4a4"), 1000
    with (
        serving("cuda", *INVARIANT, "--activations", "fp4") as server,
        contextlib.ExitStack() as stack,
    ):
        upload(server.address, *names)
        clients = [stack.enter_context(Client(server.address)) for _ in range(3)]
        bound = [[client.bind(name, memory=memory) for client in clients] for name in names]
        for sizes in ([3, 8, 2], [3, 7, 4], [5, 8]):
            calls = [padded_call(tokens, "cuda") for tokens in sizes]

            def step(calls=calls):
                results = []
                for layer in bound:
                    pending = [it.send(*call) for it, call in zip(layer, calls, strict=False)]
                    results += [each.wait() for each in pending]
                return results

            graph, results = captured(step)
            before, submitted = Scrape(server), server.log().count("submitted")
            for _ in range(steps):
                graph.replay()
            torch.cuda.synchronize()
            expected = [in_process(name, *call) for name in names for call in calls]
            assert all(map(torch.equal, results, expected))
            count = steps * len(results)
            wait_until(
                lambda b=before, n=count: (
                    increase(server, b, "requests_total", operation="moe") == n
                )
            )
            assert increase(server, before, "batch_rows_sum") == steps * len(names) * sum(sizes)
            assert server.log().count("submitted") - submitted < count / 2


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_an_open_mailbox_does_not_keep_old_weights_alive(device, change, monkeypatch, tmp_path):
    """Decoded headers, graphs and standing orders all refer to the weights."""
    planted = """if 1:
        import os, weakref
        from fp4serve_server.models.loader import WeightLoader
        def load(*arguments, real=WeightLoader.load):
            loaded = real(*arguments)
            for each in (loaded.weights.gate_up, loaded.weights.down):
                said = f"freed {loaded.version}\\n".encode()
                weakref.finalize(each.storage.untyped_storage(), os.write, 2, said)
            return loaded
        WeightLoader.load = load
    """
    run_in_children(monkeypatch, tmp_path, planted)
    with serving(device, *INVARIANT) as server, Client(server.address) as client:
        client.put_weights("layer", layers()["plain"])
        experts, call = client.bind("layer", device=device), padded_call(3, device)
        assert experts.path != "relay"
        for _ in range(20):
            assert torch.equal(experts(*call), client.moe("layer", *call))
        freed = f"freed {experts.version}"
        assert freed not in server.log()
        if change == "deleted":
            client.delete_weights("layer")
        else:
            client.put_weights("layer", layers()["other"])
        wait_until(lambda: server.log().count(freed) == 2)


def test_calls_from_mailboxes_sockets_and_grpc_share_a_batch(device):
    reports, calls = [], [padded_call(tokens, device) for tokens in (3, 5, 2, 4)]
    with (
        serving(device, *INVARIANT, *PATIENT) as server,
        Client(server.address, on_report=reports.append) as shared,
        Client(server.address, transport="stream", on_report=reports.append) as stream,
        ThreadPoolExecutor(2) as pool,
    ):
        upload(server.address, "plain")
        bound = [shared.bind("plain", device=device, memory=it) for it in ("auto", "host")]
        for client in (shared, stream):
            client.moe("plain", *padded_call(0, "cpu"))
        on_host = [[tensor.cpu() for tensor in call] for call in calls[2:]]
        pending = [experts.send(*call) for experts, call in zip(bound, calls, strict=False)]
        ordinary = pool.map(lambda it, call: it.moe("plain", *call), (shared, stream), on_host)
        for call, out in zip(calls, [*(it.wait() for it in pending), *ordinary], strict=True):
            assert torch.equal(out.to(device), in_process("plain", *call))
    assert [report.batch_requests for report in reports[2:]] == [4, 4]


def test_a_call_that_is_not_admitted_is_retried_or_fails_with_the_reason(device):
    limits = "--max-inflight-bytes", "12MiB", "--max-call-bytes", "1MiB"
    with (
        serving(device, *INVARIANT, *limits, *PATIENT, "--batch-rows", "20000") as server,
        Client(server.address) as client,
        contextlib.ExitStack() as hogs,
    ):
        upload(server.address, "plain", "other")
        experts = client.bind("plain", max_tokens=2000, device=device)
        pool, large = hogs.enter_context(ThreadPoolExecutor(6)), padded_call(1800, "cpu")
        call, others = padded_call(1800, device), [Client(server.address) for _ in range(6)]
        for hog in others:  # They connect first, since the server holds calls for only a second.
            hogs.enter_context(hog).moe("other", *padded_call(0, "cpu"))
        for hog in others:
            pool.submit(hog.moe, "other", *large)
        wait_until(lambda: Scrape(server).total("queue_depth") == 6)
        assert torch.equal(experts(*call), in_process("plain", *call))
        assert Scrape(server).total("admission_refusals_total", resource="inflight_bytes")
        client.check()
        assert experts(*padded_call(2000, device)).isnan().all()
        with refused("RESOURCE_EXHAUSTED", "plain: ", "raise --max-call-bytes"):
            client.check()


def test_an_idle_server_sleeps_and_wakes_by_itself(server, device):
    with Client(server.address) as client:
        experts, call = client.bind("w4a4", device=device), padded_call(4, device)
        experts(*call).cpu()
        time.sleep(0.2)
        before = Scrape(server)
        time.sleep(2)
        assert increase(server, before, "process_cpu_seconds_total") < 0.6
        assert torch.equal(experts(*call), in_process("w4a4", *call))


def test_a_mailbox_needs_a_token_and_ends_with_it(tmp_path):
    first, second = "a" * 32, "b" * 32
    tokens = tmp_path / "tokens"
    tokens.write_text(f"{first}\n{second}\n")
    with (
        serving(
            "cpu", *INVARIANT, "--compute-tokens", str(tokens), "--weights-tokens", str(tokens)
        ) as server,
        Client(server.address, credentials=Credentials(token=first)) as client,
    ):
        client.put_weights("plain", layers()["plain"])
        experts, call = client.bind("plain", device="cpu"), padded_call(4, "cpu")
        assert experts.path == "host"
        assert torch.equal(experts(*call), in_process("plain", *call))

        info = run(client._call(uploads.INFO, 10))
        info.socket_key = b"guess"
        with socket.socket(socket.AF_UNIX) as own, pytest.raises(ConnectionRefusedError):
            greet(own, info.mailbox_path, info)

        tokens.write_text(f"{second}\n")
        wait_until(lambda: experts(*call).isnan().all())
        with refused("UNAUTHENTICATED"):
            client.check()


@pytest.fixture
def raw(server):
    mailbox = RawMailbox(server, AREAS)
    with mailbox.socket:
        yield mailbox
    mailbox.control.close()
    mailbox.payloads.close()
    wait_until(lambda: not Scrape(server).total("shared_regions"))


@pytest.mark.parametrize(
    ("said", "changes"),
    [
        ("layout is 1", {"layout": 1}),
        ("lane is 2 of 2", {"lane": 2}),
        ("lane is -1", {"lane": -1}),
        ("positive multiple of 16", {"request_bytes": -16}),
        ("positive multiple of 16", {"reply_bytes": 24}),
        ("but the slots take", {"reply_bytes": 2**62}),
        ("greater than file size", {"memory_bytes": 2 * AREAS.nbytes}),
        ("raise --max-inflight-bytes", {"memory_bytes": 2**40}),
        ("GPU", {"device_proof": b"x", "reply_bytes": 16}),
        ("2 descriptors, not 0", {"descriptors": []}),
    ],
)
def test_a_bad_attachment_is_refused(raw, said, changes):
    assert said in raw.attach(**changes).failure.message


def test_memory_that_could_be_cut_short_is_refused(raw):
    unsealed = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.ftruncate(unsealed, AREAS.nbytes)
    fcntl.fcntl(unsealed, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
    assert "sealed" in raw.attach([raw.control.descriptor, unsealed]).failure.message
    os.close(unsealed)


@pytest.mark.parametrize(
    ("said", "shape", "binding"),
    [
        ("do not fit the mailbox", Shape(0, 8, 2, torch.bfloat16).pack(), {}),
        ("do not fit the mailbox", Shape(0, 4, 2, torch.bfloat16).pack(), {"parts": 2}),
        ("do not fit the mailbox", Shape(0, 2, 1024, torch.uint8).pack(), {}),
        ("over the limit", Shape(0, 2**24 - 1, 2, torch.bfloat16).pack(), {}),
        ("topk_ids has shape [1, 0]", Shape(0, 1, 0, torch.bfloat16).pack(), {}),
        ("names no dtype", 2**64 - 2**16, {}),
        ("x", Shape(0, 1, 2, torch.bfloat16).pack(), {"hidden_size": 16}),
        ("x", Shape(0, 1, 2, torch.bfloat16).pack(), {"hidden_size": -16}),
        ("requires version abc", Shape(0, 1, 2, torch.bfloat16).pack(), {"version": "abc"}),
    ],
)
def test_a_bad_header_is_refused_and_the_next_call_is_served(raw, said, shape, binding):
    assert not raw.attach().HasField("failure")
    raw.bind(**binding)
    raw.post(shape)
    refusal = raw.response()
    assert (refusal.id, said in refusal.failure.message) == (SLOTS + 2, True), refusal
    assert not raw.page.lanes_with_result(2, 1, 1)
    raw.post(Shape(1, 1, 2, torch.bfloat16).pack())  # It waits until its binding arrives.
    raw.bind(id=1)
    wait_until(lambda: raw.page.lanes_with_result(2, 2, 1) == [1])


def test_a_server_fails_a_mailbox_whose_relay_has_gone(raw):
    raw.attach()
    raw.socket.close()
    wait_until(raw.page.failure)
