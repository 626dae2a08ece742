import pytest
import torch

from fp4serve_kernels import NVFP4Tensor
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import codec
from fp4serve_proto.wire.memory import host_bytes
from tests.support.inputs import OUTPUT_TYPES, random_nvfp4


def round_trip(tensor):
    message = pb.Tensor()
    memory = bytearray().join(map(host_bytes, codec.write_header(tensor, message)))
    return codec.read_tensor(pb.Tensor.FromString(message.SerializeToString()), memoryview(memory))


@pytest.mark.parametrize("dtype", OUTPUT_TYPES, ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:],
        lambda x: x[:0],
        lambda x: x[2:3, 1],
        lambda x: x[1, 1],
        lambda x: x[:1].expand(3, 5),
    ],
)
def test_floats_keep_their_values_however_they_lie(dtype, view):
    x = view(torch.randn(4, 5).to(dtype))
    torch.testing.assert_close(round_trip(x), x, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3, 32), (0, 16), (1, 3, 16), (4, 3, 48)])
def test_nvfp4_keeps_its_values(shape):
    x = random_nvfp4(*shape)
    for each in (x, NVFP4Tensor(x.data, x.scales, 0.5)):
        assert torch.equal(round_trip(each).dequantize(), each.dequantize())
