"""Turns a function that takes groups of flags into a Typer command."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_origin

from fp4serve_server.cli.options import SIZE, in_units


def as_command(command: Callable[..., None]) -> Callable[..., None]:
    """Let a parameter be a dataclass of flags, whose `title` heads their panel of --help."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            fields = inspect.signature(groups[name]).parameters.values()
            flags += [_for_help(field, groups[name].title) for field in fields]
        else:
            flags.append(_for_help(parameter))

    @functools.wraps(command)
    def run(**given: Any) -> None:
        built = {
            name: group(**{each.name: given.pop(each.name) for each in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**given, **built)

    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flags}
    return run


def _for_help(parameter: inspect.Parameter, panel: str | None = None) -> inspect.Parameter:
    parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
    if get_origin(parameter.annotation) is not Annotated:
        return parameter
    kind, shared = get_args(parameter.annotation)
    option = copy.copy(shared)
    option.rich_help_panel = panel or option.rich_help_panel
    if kind is bool:
        option.metavar = ""  # Otherwise it would seem to take a value.
    elif option.metavar == SIZE and parameter.default:
        option.show_default = in_units(parameter.default)
    return parameter.replace(annotation=Annotated[kind, option])
