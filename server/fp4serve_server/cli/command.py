"""Turns a function that takes groups of flags into a Typer command."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

from fp4serve_server.cli.options import PREFIX, SIZE, in_units


def as_command(command: Callable[..., None]) -> Callable[..., None]:
    """Let a parameter be a dataclass of flags, whose `title` heads their panel of --help."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            fields = inspect.signature(groups[name]).parameters.values()
            flags += [_as_flag(field, groups[name].title) for field in fields]
        else:
            flags.append(_as_flag(parameter))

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


def _as_flag(parameter: inspect.Parameter, panel: str | None = None) -> inspect.Parameter:
    """The parameter `top_k` becomes the flag --top-k, with the variable FP4SERVE_TOP_K."""
    parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
    kind, declare = get_args(parameter.annotation) or (None, None)
    if not isinstance(declare, functools.partial):
        return parameter
    name = parameter.name.removesuffix("_")
    variable = PREFIX + name.upper()
    option = declare(f"--{name.replace('_', '-')}", envvar=variable, rich_help_panel=panel)
    if kind is bool:
        option.metavar = ""  # Otherwise it would seem to take a value.
    elif option.metavar == SIZE and parameter.default:
        option.show_default = in_units(parameter.default)
    return parameter.replace(annotation=Annotated[kind, option])
