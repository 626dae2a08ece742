"""Turns the header of a call to a bound layer into the request that it stands for."""

from functools import partial
from typing import cast

import torch

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import codec, mailbox
from fp4serve_server.engine.request import MoeOp
from fp4serve_server.frontend.decode import DecodedRequest
from fp4serve_server.frontend.handler import RequestHandler
from fp4serve_server.frontend.payloads import OffsetPayload
from fp4serve_server.status import RequestError


class Binding:
    def __init__(self, message: pb.Bindings.Binding, handler: RequestHandler) -> None:
        if not message.part < message.parts <= mailbox.MAX_LANES:
            raise ValueError(f"binding {message.id} is part {message.part} of {message.parts}")
        self.part = message.part
        self._message = message
        self._signature = message.SerializeToString()
        self._handler = handler

    def decode(self, shape: int) -> DecodedRequest:
        decode = partial(self._decode, shape)
        return self._handler.signatures.get_or_decode((self._signature, shape), decode)

    def _decode(self, word: int) -> DecodedRequest:
        try:
            shape = mailbox.Shape.unpack(word)
        except ValueError as error:
            raise RequestError(str(error)) from None
        binding = self._message
        layout = shape.layout(binding.hidden_size)
        out_dtype = torch.float32 if binding.parts > 1 else shape.result_dtype
        routing = shape.tokens, shape.top_k
        message = pb.MoeRequest(
            layer=binding.layer,
            version=binding.version,
            x=pb.Tensor(shape=(shape.tokens, binding.hidden_size)),
            topk_ids=pb.Tensor(dtype=pb.DTYPE_INT32, shape=routing, offset=layout.ids),
            topk_weights=pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=routing, offset=layout.weights),
            out_dtype=codec.wire_dtype(out_dtype),
        )
        message.x.dtype = pb.DTYPE_NVFP4 if shape.is_packed else codec.wire_dtype(shape.x_dtype)
        message.x.global_scales.extend([binding.input_scale] * shape.is_packed)
        decoded = self._handler.decode(message, OffsetPayload(layout.nbytes, self._handler.limits))
        cast("MoeOp", decoded.spec.ops[0]).is_unchecked = True
        return decoded
