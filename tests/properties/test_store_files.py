"""A store gives back exactly what it was given, or says that it cannot."""

import contextlib
import io
import itertools
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import event, given
from hypothesis import strategies as st

from fp4serve_kernels import MoELayer
from fp4serve_server.models.loader import HostWeights, Origin, Projection
from fp4serve_server.models.store import format
from fp4serve_server.models.store.folder import file_name, open_store
from fp4serve_server.status import RequestError
from tests.support.fuzzing import corrupted_bytes
from tests.support.stored import catalogue

CONTENTS = [
    HostWeights(w if isinstance(w, MoELayer) else Projection(w, bias), origin)
    for w, bias in catalogue().values()
    for origin in (Origin(), Origin("step é", "0123", 256, 2))
]
any_content = st.sampled_from(range(len(CONTENTS))).map(CONTENTS.__getitem__)
names = st.sampled_from(["w", "W", "../w", "a/b", "a-b"]) | st.text(min_size=1, max_size=256)
scalars = st.none() | st.integers(-1, 2**65) | st.floats() | st.sampled_from(["U8", "F64", "1", ""])


def encoded(name, content):
    format.write(file := io.BytesIO(), name, content)
    return file.getvalue()


@st.composite
def with_a_corrupted_header(draw, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    entry = header[draw(st.sampled_from(sorted(header)))]
    key, value = draw(st.sampled_from(sorted(entry))), entry.copy()
    shuffled = st.permutations(value[key]) if isinstance(value[key], list) else st.nothing()
    entry[key] = draw(scalars | st.lists(scalars, max_size=3) | shuffled)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


@given(any_content, st.data())
def test_no_damage_goes_unnoticed(content, data):
    good = encoded("w", content)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file_name("w"))
        path.write_bytes(data.draw(corrupted_bytes(good) | with_a_corrupted_header(good)))
        try:
            assert encoded(*format.read(path)) == good
        except format.UnreadableError:
            event("refused")


class Killed(BaseException):
    pass


@contextlib.contextmanager
def cut_short(step, how):
    """At a step of the change. After a kill nothing more reaches the disk, so nothing is tidied."""
    steps, real_write = itertools.count(), format.write

    def guard(real):
        def guarded(*arguments, **named):
            if (at := next(steps)) == step or (at > step and how is Killed):
                raise how(28, "No space left on device")
            return real(*arguments, **named)

        return guarded

    def write(file, *what):
        real_write(mock.Mock(write=guard(file.write)), *what)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(format, "write", write))
        for name in ("fsync", "replace", "unlink"):
            stack.enter_context(mock.patch.object(os, name, guard(getattr(os, name))))
        yield


changes = st.tuples(
    names, st.none() | any_content, st.integers(0, 24), st.sampled_from([Killed, OSError])
)


@given(st.lists(changes, max_size=6))
def test_any_change_that_is_cut_short_leaves_the_old_or_the_new(history):
    with tempfile.TemporaryDirectory() as folder:
        allowed = [{}]
        for name, content, step, how in [*history, ("", None, 99, Killed)]:
            with open_store(Path(folder)) as store:
                found = {held[0]: encoded(*held) for held in map(store.read, store.files())}
                assert found in allowed
                assert len(list(Path(folder).iterdir())) == len(found) + 1  # and the lock
                new = {key: value for key, value in found.items() if key != name}
                new |= {name: encoded(name, content)} if content else {}
                try:
                    with cut_short(step, how):
                        store.put(name, content) if content else store.delete(name)
                    allowed = [new]
                except (Killed, RequestError):
                    event("cut short")
                    allowed = [found, new]
