"""Hypothesis strategies that corrupt valid messages and bytes, to reach deep into a parser."""

import contextlib

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import strategies as st

_EDGES = [2**power + step for power in (7, 10, 16, 20, 31, 32, 40, 62, 63) for step in (-1, 0)]
_INTEGERS = st.integers(-2, 70) | st.sampled_from([*_EDGES, -(2**31), -(2**63), 2**64 - 1])
_NAMES = ["w", "layer", "swiglu_oai", "relu2", "geglu", "", "../w", "\0", "é" * 20_000]
_VALUES = {
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_ENUM: st.integers(-1, 8),
    Field.CPPTYPE_FLOAT: st.floats(width=32),
    Field.CPPTYPE_DOUBLE: st.floats(),
    Field.CPPTYPE_STRING: st.sampled_from(_NAMES) | st.text(max_size=4),
}


@st.composite
def corrupted_bytes(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        at, new = draw(st.integers(0, len(data))), draw(st.binary(max_size=4))
        dropped = draw(st.sampled_from([len(new), len(new), 0, 1, 16, len(data)]))
        data = data[:at] + new + data[at + dropped :]
    return data


@st.composite
def corrupted_message(draw, good):
    """One to three fields, at any depth, are set, cleared or repeated."""
    (message := type(good)()).CopyFrom(good)
    for _ in range(draw(st.integers(1, 3))):
        owner, field = draw(st.sampled_from(list(_fields(message))))
        with contextlib.suppress(ValueError):  # The field's type may have no such value.
            _change(draw, owner, field)
    return message


def corrupted(good):
    """Return a strategy for the serialised bytes of a corrupted message."""
    whole = corrupted_message(good).map(lambda message: message.SerializeToString())
    return st.one_of(whole, whole.map(bytes), corrupted_bytes(good.SerializeToString()))


def _is_repeated(owner, field):
    return hasattr(getattr(owner, field.name), "extend")


def _fields(message):
    yield from ((message, field) for field in message.DESCRIPTOR.fields)
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if _is_repeated(message, field) else [value]:
                yield from _fields(child)


def _change(draw, owner, field):
    held, values = getattr(owner, field.name), _VALUES.get(field.cpp_type, _INTEGERS)
    if draw(st.integers(0, 5)) == 5:
        owner.ClearField(field.name)
    elif field.message_type and _is_repeated(owner, field):
        held.extend(held[:1] * draw(st.sampled_from([1, 2, 70, 1100])))
    elif field.message_type:
        held.SetInParent()
    elif _is_repeated(owner, field):
        at = draw(st.integers(0, len(held)))
        held[:] = [*held[:at], draw(values), *held[at + draw(st.integers(0, 2)) :]]
    else:
        setattr(
            owner, field.name, draw(corrupted_bytes(held) if isinstance(held, bytes) else values)
        )
