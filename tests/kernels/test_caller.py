"""The caller's kernels compile with what torch's wheels bring, and agree with the host's layout."""

import re
from itertools import pairwise

import pytest

from fp4serve_kernels._native import caller
from fp4serve_kernels._native.build import SOURCES
from fp4serve_proto.wire import mailbox


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0), (12, 0)])
def test_nvrtc_compiles_them_with_no_toolkit(capability, monkeypatch):
    monkeypatch.setenv("PATH", "")
    cubin = caller.compile_caller(capability)
    assert b".text.send" in cubin
    assert b".text.prefetch" in cubin
    assert b".text.receive" in cubin


def test_the_host_gives_their_fields_in_order():
    source = re.sub("//.*", "", (SOURCES / "mailbox/call.cuh").read_text())
    declarations = source.partition("struct Call {")[2].partition("__device__")[0]
    names = tuple(re.findall(r"(\w+)[,;]", declarations))
    assert names == caller.SlotAddresses._fields + caller.CallFields._fields


def test_the_host_has_their_constants():
    source = "".join(
        (SOURCES / it).read_text() for it in ("common/stripes.cuh", "mailbox/call.cuh")
    )
    constants = {name: int(value) for name, value in re.findall(r"\b(k\w+) = (\d+)[,;]", source)}
    stripes, step = constants["kCount"], constants["kStepVectors"]
    assert (stripes, step) == (caller._STRIPES, caller._THREADS)
    assert constants["kTicketBits"] == caller.CallerKernels.TICKET_BITS
    assert mailbox.is_large(stripes * step, 8)
    assert not mailbox.is_large(stripes * step - 1, 8)
    areas = mailbox.Areas(256, 256, 1)
    edges = areas.request_progress(0), areas.reply_progress(0), areas.request(0)
    assert {end - start for start, end in pairwise(edges)} == {
        8 * stripes * constants["kWordStride"]
    }
