"""The caller's kernels compile with what torch's wheels bring, and agree with the host's layout."""

import re

import pytest

from fp4serve_kernels._native import caller
from fp4serve_kernels._native.build import SOURCES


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
