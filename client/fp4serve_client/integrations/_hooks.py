"""Checks that an engine still has the names that its plugin builds on."""

import inspect
import pkgutil
from collections.abc import Mapping


def require_hooks(engine: str, tested: str, hooks: Mapping[str, str]) -> None:
    """Raise unless every hook exists.

    Args:
        engine: Its name and version go in the message.
        tested: So do the versions that the plugin has been tested with.
        hooks: Each "module:attribute" has the names of the parameters that it must take.
    """
    for name, parameters in hooks.items():
        if problem := _problem_with(name, parameters.split()):
            raise RuntimeError(
                f"FP4SERVE_ADDRESS is set, but {engine} has moved a hook that fp4serve needs: "
                f"{name} {problem}. Install a tested version ({tested}), or upgrade fp4serve"
            )


def _problem_with(name: str, parameters: list[str]) -> str | None:
    try:
        hook = pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        return f"cannot be found ({error})"
    missing = [each for each in parameters if each not in inspect.signature(hook).parameters]
    return f"takes no {' or '.join(missing)}" if missing else None
