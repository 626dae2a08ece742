"""Tensors and layers that users wrote with torch.save."""

import io

import torch

from tests.support.checkpoints import DATA
from tests.support.stored import catalogue


def same(one, other):
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and torch.equal(one.float(), other.float())
    if not hasattr(one, "__dict__"):
        return one == other
    return all(same(getattr(one, name), getattr(other, name)) for name in vars(one) | vars(other))


def test_what_the_first_release_saved_loads():
    loaded, expected = torch.load(DATA / "saved_v1.pt"), catalogue()
    assert list(loaded) == list(expected)
    assert [name for name, (held, _) in expected.items() if not same(held, loaded[name])] == []
    assert not same(loaded["model.layers.1"].gate, loaded["model.layers.1"].up)


def test_what_is_saved_names_no_private_module():
    torch.save({name: held for name, (held, _) in catalogue().items()}, file := io.BytesIO())
    assert b"fp4serve_kernels\n" in file.getvalue()
    assert b"fp4serve_kernels._" not in file.getvalue()
