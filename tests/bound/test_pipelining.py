"""A large call crosses host memory while it is being written, and still has the same bits."""

import time

import pytest
import torch

from fp4serve_client import Client
from fp4serve_proto.wire.mailbox import BUSY_SECONDS, SLOTS, Areas, Shape, is_large, request_tensors
from fp4serve_proto.wire.memory import tensor_from_buffer
from tests.support.bound import (
    HIDDEN,
    INVARIANT,
    RawMailbox,
    captured,
    in_process,
    layers,
    local_servers,
    padded_call,
    upload,
)
from tests.support.fleet import addresses, frozen
from tests.support.server import PATIENT, Scrape, serving, wait_until

STRIPES, STEP_VECTORS, WORD_STRIDE = 32, 1024, 16
FEWEST = next(tokens for tokens in range(9999) if is_large(tokens, HIDDEN))
MOST = 2500  # Its last step ends in the middle of a warp, and only some stripes make it.
AREAS = Areas(2 << 20, 2 << 20, 2)


@pytest.fixture(scope="module")
def server(device):
    with serving(device, *INVARIANT, "--activations", "16bit") as started:
        upload(started.address, "plain", "other")
        yield started


@pytest.fixture(scope="module")
def fp4_server(device):
    with serving(device, *INVARIANT, "--activations", "fp4") as started:
        upload(started.address, "w4a4", "llama")
        yield started


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("needs a CUDA GPU")
    return device


def bind(client, name, device):
    experts = client.bind(name, max_tokens=MOST, device=device, memory="host")
    assert experts.path == "host"
    return experts


def failures_of(server):
    """The relay would hide these, by sending the call again."""
    scrape = Scrape(server)
    return scrape.total("requests_total") - scrape.total("requests_total", status="OK")


def memory_of(experts):
    (route,) = experts._routes.values()
    return route.mailbox.memory


def progress_words(view, offset):
    return view[offset:].cast("Q")[: STRIPES * WORD_STRIDE : WORD_STRIDE]


def tag(sequence, lane=0):
    return (sequence << 8 | lane) << 16


def steps_of(stripe, tokens):
    return len(range(stripe * STEP_VECTORS, tokens * HIDDEN // 8, STRIPES * STEP_VECTORS))


def has_followed_its_reply(experts, slot, tokens):
    memory = memory_of(experts)
    words = progress_words(memory.payloads.view, memory.areas.reply_progress(slot))
    start = tag(memory.page.sequences[slot])
    (route,) = experts._routes.values()
    prefetched = route.mailbox._caller._states[slot].view(torch.int64) == start
    is_written = words.tolist() == [start + steps_of(stripe, tokens) for stripe in range(STRIPES)]
    return is_written and prefetched.sum() == STRIPES


@pytest.mark.parametrize("name", layers())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_call_has_the_bits_of_the_in_process_one(server, fp4_server, device, name, dtype):
    owner = fp4_server if name in ("w4a4", "llama") else server
    before = failures_of(owner)
    with Client(owner.address) as client:
        experts = bind(client, name, device)
        for tokens, top_k in [(FEWEST - 1, 2), (FEWEST, 1), (MOST, 5), (MOST + FEWEST, 2)]:
            call = padded_call(tokens, device, top_k, dtype)
            assert torch.equal(experts(*call), in_process(name, *call))
    assert failures_of(owner) == before


@pytest.mark.parametrize("name", ["plain", "w4a4"])
@pytest.mark.parametrize("tokens", [FEWEST, MOST])
def test_each_replay_is_pipelined_and_reads_its_inputs_anew(server, fp4_server, gpu, name, tokens):
    """All but the first few are launched by standing orders."""
    owner = fp4_server if name == "w4a4" else server
    before = Scrape(owner).total("requests_total", operation="moe")
    with Client(owner.address) as client:
        experts, static = bind(client, name, gpu), padded_call(tokens, gpu)
        graph, results = captured(
            lambda: [it.wait() for it in [experts.send(*static) for _ in "ab"]]
        )
        for _ in range(30):
            for tensor, new in zip(static, padded_call(tokens, gpu), strict=True):
                tensor.copy_(new)
            graph.replay()
            assert all(torch.equal(out, in_process(name, *static)) for out in results)
        graph, out = captured(lambda: experts(*static))  # This one has nothing to merge with.
        graph.replay()
        assert torch.equal(out, results[0])
        assert any(has_followed_its_reply(experts, slot, tokens) for slot in range(SLOTS))
    wait_until(lambda: Scrape(owner).total("requests_total", operation="moe") == before + 61)


@pytest.mark.parametrize(
    "flags",
    [("--batch-rows", "700"), ("--workspace-bytes", "1MiB"), PATIENT],
    ids=["chunks", "slices", "merged"],
)
def test_a_server_that_cannot_pipeline_a_call_waits_for_all_of_it(device, flags):
    with serving(device, *INVARIANT, *flags) as server, Client(server.address) as client:
        upload(server.address, "plain")
        experts = bind(client, "plain", device)
        for _ in range(2):
            calls = [padded_call(tokens, device) for tokens in (FEWEST, MOST)]
            pending = [experts.send(*call) for call in calls]
            for call, each in zip(calls, pending, strict=True):
                assert torch.equal(each.wait(), in_process("plain", *call))
        assert not failures_of(server)


@pytest.mark.shards
def test_shards_each_follow_the_request(device):
    with local_servers(device, None, [], []) as pair, Client(addresses(pair)) as client:
        client.put_weights("plain", layers()["plain"])
        experts = bind(client, "plain", device)
        for _ in range(6):
            call = padded_call(MOST, device, 4)
            assert torch.equal(experts(*call), client.moe("plain", *call))
        assert not any(map(failures_of, pair))


def test_a_reply_that_stops_halfway_is_copied_again(server, gpu):
    with Client(server.address) as client:
        experts, call = bind(client, "plain", gpu), padded_call(MOST, gpu)
        experts(*padded_call(MOST, gpu)).cpu()  # The lane now has another call's result.
        expected, memory = in_process("plain", *call), memory_of(experts)
        slot = memory.page.sequences.tolist().index(1)
        with frozen(server):
            out = experts(*call)
            wait_until(lambda: memory.page.on_host[slot] == 2)
            words = progress_words(memory.payloads.view, memory.areas.reply_progress(slot))
            for stripe in range(STRIPES):  # One stripe is short of its last step.
                words[stripe] = tag(2) + steps_of(stripe, MOST) - (stripe == 7)
            memory.page.wake(slot)
            time.sleep(0.2)
        assert torch.equal(out, expected)
        client.check()


class SlowWriter(RawMailbox):
    """Plays a caller's GPU that has posted a header, and has written only so many steps."""

    SHAPE = Shape(0, MOST, 2, torch.bfloat16)

    def __init__(self, server):
        super().__init__(server, AREAS)
        assert not self.attach().HasField("failure")
        self.bind(layer="plain", input_scale=0)
        self._call = padded_call(MOST, "cpu")
        for slot in range(SLOTS):
            request = request_tensors(self.payloads.view[AREAS.request(slot) :], self.SHAPE, HIDDEN)
            for tensor, value in zip(request, self._call, strict=True):
                tensor.copy_(value)
        time.sleep(2 * BUSY_SECONDS)  # It is then the server's only caller.

    def start(self, missing_steps=0, slot=2):
        words = progress_words(self.payloads.view, AREAS.request_progress(slot))
        for stripe in range(STRIPES):
            done = steps_of(stripe, MOST) - missing_steps * (stripe == 3)
            words[stripe] = tag(self.page.sequences[slot] + 1) + max(done, 0)
        self.post(self.SHAPE.pack(), is_whole=False, slot=slot)

    def is_answered(self, slot=2):
        return bool(self.page.lanes_with_result(slot, self.page.sequences[slot], 1))

    def repeat(self, calls, slot=2):
        """These are answered by their progress words alone. A few make a standing order."""
        for _ in range(calls):
            self.start(slot=slot)
            ends_at = time.monotonic() + 30
            while not self.is_answered(slot):  # After a sleep, the server would doze.
                assert time.monotonic() < ends_at

    def check_result(self, device, slot=2):
        wait_until(lambda: self.is_answered(slot))
        size, start = (MOST, HIDDEN), AREAS.reply(slot, 1)
        out = tensor_from_buffer(self.payloads.view, torch.bfloat16, size, start)
        expected = in_process("plain", *(each.to(device) for each in self._call))
        assert torch.equal(out, expected.cpu())
        out.zero_()

    def finish(self, device, slot=2):
        self.page.on_host[slot] = self.page.sequences[slot]
        self.check_result(device, slot)

    def check_that_the_server_waits(self, device):
        self.start()
        time.sleep(0.3)
        assert not self.is_answered()
        self.finish(device)


def test_a_gpu_follows_the_writer_and_a_cpu_waits_for_it(server, device):
    writer = SlowWriter(server)
    with writer.socket:
        if device == "cpu":
            writer.check_that_the_server_waits(device)
        else:
            for calls in (1, 8):
                writer.repeat(calls)
                writer.check_result(device)


@pytest.mark.parametrize("missing_steps", [1, 99], ids=["in-x", "in-the-routing"])
@pytest.mark.parametrize("earlier_calls", [1, 8], ids=["new", "recurring"])
def test_a_caller_that_stalls_is_not_followed_again(server, gpu, missing_steps, earlier_calls):
    before = Scrape(server).total("requests_total", status="DEADLINE_EXCEEDED")
    writer = SlowWriter(server)
    with writer.socket:
        writer.repeat(earlier_calls)
        writer.start(missing_steps)
        refusal = writer.response()
        assert refusal.id == (earlier_calls + 1) * SLOTS + 2
        assert "did not finish writing" in refusal.failure.message
        assert not writer.is_answered()
        assert Scrape(server).total("requests_total", status="DEADLINE_EXCEEDED") == before + 1
        for _ in range(2):
            writer.check_that_the_server_waits(gpu)


def test_a_caller_cannot_hide_a_stall_behind_a_newer_call(server, gpu):
    writer, before = SlowWriter(server), failures_of(server)
    with writer.socket:
        for _ in range(100):
            writer.start(missing_steps=1)
            time.sleep(0.002)
        writer.check_that_the_server_waits(gpu)
    assert 1 <= failures_of(server) - before <= 2


@pytest.mark.parametrize("milliseconds", [10.2, 10.4, 10.6, 10.8, 11.0])
def test_a_call_that_comes_just_as_another_stalls_is_served(server, gpu, milliseconds):
    writer = SlowWriter(server)
    with writer.socket:
        for slot in (2, 3):
            writer.repeat(8, slot)
        writer.start(missing_steps=99)
        due_at = time.monotonic() + milliseconds / 1000
        while time.monotonic() < due_at:
            pass
        writer.start(slot=3)
        assert writer.response().id % SLOTS == 2
        writer.finish(gpu, slot=3)
        writer.check_that_the_server_waits(gpu)
