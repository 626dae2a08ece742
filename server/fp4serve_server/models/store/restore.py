"""Making a store's weights resident again."""

import logging
from pathlib import Path

from fp4serve_server import heap
from fp4serve_server.errors import RequestError, StartupError
from fp4serve_server.models.loader import WeightLoader
from fp4serve_server.models.registry import Registry
from fp4serve_server.models.store.folder import Store
from fp4serve_server.models.store.format import UnreadableError
from fp4serve_server.observability.logs import fields
from fp4serve_server.status import is_out_of_memory

_log = logging.getLogger(__name__)


def restore(store: Store, registry: Registry, placement: WeightLoader) -> None:
    """A bad file is reported and left alone. A good one that cannot be served stops the start."""
    for path in (files := store.files()):
        try:
            _load(path, store, registry, placement)
        except UnreadableError as error:
            store.skipped.add(path.name)
            _log.error("a stored file is skipped", extra=fields(file=str(path), error=str(error)))
        except Exception as error:
            if not (
                isinstance(error, RequestError | TypeError | ValueError) or is_out_of_memory(error)
            ):
                raise
            raise StartupError(f"cannot serve {path}: {error}. Or move the file away") from None
        heap.trim()
    skipped = len(store.skipped)
    _log.info("the store is loaded", extra=fields(loaded=len(files) - skipped, skipped=skipped))


def _load(path: Path, store: Store, registry: Registry, placement: WeightLoader) -> None:
    """The host's copy goes when this returns, before the next file is read."""
    name, content = store.read(path)
    registry.check_writable(name)
    source = placement.check(content)
    registry.check_room(name, placement.bytes_for(source))
    registry.put(name, placement.load(source))
