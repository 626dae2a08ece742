"""The simulated GPU lets a call touch exactly the memory that its arguments describe."""

import pytest
import torch

from fp4serve_kernels import DeviceError, grouped_gemm, moe, prepare
from fp4serve_kernels._moe import gpu
from tests.support.inputs import random_nvfp4
from tests.support.layers import random_call, random_layer
from tools.ptxsim import bounds

pytestmark = pytest.mark.nvcc


@pytest.mark.parametrize("operand", ["a", "a_scales", "out"])
def test_an_operand_s_range_has_no_byte_to_spare(operand, b200, monkeypatch):
    call = random_nvfp4(5, 64), prepare(random_nvfp4(2, 8, 64), "cpu"), [2, 3]
    grouped_gemm(*call)
    read_problem = bounds._read_problem

    def one_byte_short(address):
        problem = read_problem(address)
        exact = getattr(problem, operand)
        return problem._replace(**{operand: exact._replace(nbytes=exact.nbytes - 1)})

    monkeypatch.setattr(bounds, "_read_problem", one_byte_short)
    with pytest.raises(DeviceError, match="out of bounds"):
        grouped_gemm(*call)


def overlapping(plan):
    a = plan.gate_up.spans[0]
    return plan._replace(slot_rows=plan.slot_rows._replace(offset=a.offset + 16))


def too_short(plan):
    return plan._replace(workspace_bytes=plan.workspace_bytes - 512)


@pytest.mark.parametrize("break_plan", [overlapping, too_short])
def test_a_layer_s_workspace_must_hold_its_parts(break_plan, b200, monkeypatch):
    layer, make_plan = random_layer(2, 64, 32), gpu._plan
    call = prepare(layer, "cpu"), *random_call(5, layer)
    assert torch.isfinite(moe(*call)).all()
    monkeypatch.setattr(gpu, "_plan", lambda *given: break_plan(make_plan(*given)))
    with pytest.raises(DeviceError, match="out of bounds: in the workspace"):
        moe(*call)
