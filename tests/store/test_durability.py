"""A kill leaves the kernel's cache, but a power cut leaves only what has been synced."""

import errno
import os

import pytest

from fp4serve_server.models.loader import HostWeights, Projection
from fp4serve_server.models.store.folder import file_name, open_store
from fp4serve_server.status import RequestError
from tests.support.inputs import random_nvfp4


@pytest.fixture
def store(folder):
    with open_store(folder) as made:
        yield made


def test_a_file_is_synced_before_it_has_its_name_and_the_folder_after(store, folder, monkeypatch):
    path, synced, fsync = folder / file_name("w"), [], os.fsync

    def note(descriptor):
        state = os.fstat(descriptor)
        is_folder = os.path.samestat(state, folder.stat())
        synced.append(("folder" if is_folder else state.st_size, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    store.put("w", HostWeights(Projection(random_nvfp4(8, 32), None)))
    size = path.stat().st_size
    store.delete("w")
    assert synced == [(size, False), ("folder", True), ("folder", False)]


def test_a_failed_sync_is_a_failed_upload(store, folder, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    store.put("w", HostWeights(Projection(random_nvfp4(8, 32), None)))
    before = (folder / file_name("w")).read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(RequestError, match="the store cannot be written: Input/output error"):
        store.put("w", HostWeights(Projection(random_nvfp4(8, 32), None)))
    assert [path.read_bytes() for path in store.files()] == [before]
