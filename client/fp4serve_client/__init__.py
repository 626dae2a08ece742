"""The Python client of an fp4serve server.

Engines import this package to find its plugins, and only log an import that fails. So it imports
nothing until it is used, when a plugin can stop the engine instead.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp4serve_client._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        return getattr(importlib.import_module("fp4serve_client._api"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
