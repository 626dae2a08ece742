"""Refuses the settings that Typer would silently ignore."""

import collections
import difflib
import os
import re
from typing import Any

from typer.core import TyperCommand

from fp4serve_server.cli.options import PREFIX, is_on_command_line

# The client and the kernels read the first four kinds. Kubernetes sets the last two in each pod,
# if there is a Service whose name starts with ours.
_NOT_FLAGS = re.compile(
    r"ADDRESS|WAIT_SECONDS|CACHE_DIR|CLIENT_\w+|(\w+_)?(PORT(_\d\w+)?|SERVICE_(HOST|PORT)\w*)"
)
# Compose leaves it empty when there is no model, and a missing model fails every call anyway.
_MAY_BE_EMPTY = f"{PREFIX}MODEL"


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in collections.Counter(given).items():
            if count > 1 and not option.multiple:
                ctx.fail(f"{option.opts[0]} is given more than once")
        rest = super().parse_args(ctx, args)  # --help ends here, whatever the variables are.
        self._refuse_empty_variables(ctx)
        _refuse_unknown_variables(ctx)
        return rest

    def _refuse_empty_variables(self, ctx: Any) -> None:
        """A template's unset variable leaves one empty, and the default may be far from right."""
        for option in self.params:
            is_empty = option.envvar != _MAY_BE_EMPTY and os.environ.get(str(option.envvar)) == ""
            if is_empty and not is_on_command_line(ctx, str(option.name)):
                ctx.fail(f"{option.envvar} is empty: set it, or unset it")


def _refuse_unknown_variables(ctx: Any) -> None:
    commands = ctx.find_root().command.commands.values()
    variables = (option.envvar for command in commands for option in command.params)
    known = {variable.removeprefix(PREFIX) for variable in variables if variable}
    for variable in sorted(os.environ):
        name = variable.removeprefix(PREFIX)
        if name != variable and name not in known and not _NOT_FLAGS.fullmatch(name):
            similar = difflib.get_close_matches(name.upper(), known, 1)
            remedy = f"did you mean {PREFIX}{similar[0]}?" if similar else "unset it"
            ctx.fail(f"{variable} is not a setting: {remedy}")
