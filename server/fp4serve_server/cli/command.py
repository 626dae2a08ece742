"""From a function and its groups of flags to what Typer takes."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from fp4serve_server.cli.options import SIZE, in_units


def as_command(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a parameter be a dataclass of flags, whose `title` heads their panel of --help."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            fields = inspect.signature(groups[name]).parameters.values()
            flags += [_presented(field, groups[name].title) for field in fields]
        else:
            flags.append(_presented(parameter))

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        made = {
            name: group(**{each.name: given.pop(each.name) for each in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**given, **made)

    gather.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in flags}
    return gather


def _presented(parameter: inspect.Parameter, panel: str | None = None) -> inspect.Parameter:
    """As --help is to show it."""
    parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
    if get_origin(parameter.annotation) is not Annotated:
        return parameter
    kind, shared = get_args(parameter.annotation)
    option = copy.copy(shared)
    option.rich_help_panel = panel or option.rich_help_panel
    if kind is bool:
        option.metavar = ""  # or it would seem to take a value
    elif option.metavar == SIZE and parameter.default:
        option.show_default = in_units(parameter.default)
    return parameter.replace(annotation=Annotated[kind, option])
