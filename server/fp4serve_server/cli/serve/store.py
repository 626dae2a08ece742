"""The flags of `serve` that say where uploads are kept."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import typer

from fp4serve_server.address import Address
from fp4serve_server.cli.options import flag, is_on_command_line, nonempty_path

if TYPE_CHECKING:
    from fp4serve_server.models.store.folder import Store


@dataclass(frozen=True)
class StoreArgs:
    title: ClassVar = "The store"

    store: Annotated[
        Path | None,
        nonempty_path("Keep uploads in this folder. The default is under ~/.local/state/fp4serve."),
    ] = None
    no_store: Annotated[bool, flag("Keep uploads only in memory, so a restart loses them.")] = False

    def reconciled(self, context: typer.Context) -> Self:
        """Let either flag override the other's variable, as it does its own."""
        if not (self.store and self.no_store):
            return self
        is_off = is_on_command_line(context, "no_store")
        if is_off == is_on_command_line(context, "store"):
            both = "--store and --no-store" if is_off else "FP4SERVE_STORE and FP4SERVE_NO_STORE"
            raise typer.BadParameter(f"{both} are both given: choose one")
        return replace(self, no_store=is_off)

    def open(self, address: Address) -> "contextlib.AbstractContextManager[Store | None]":
        from fp4serve_server.models.store.folder import open_store
        from fp4serve_server.models.store.location import default_folder

        if self.no_store:
            return contextlib.nullcontext()
        if self.store:
            return open_store(self.store.absolute())
        return open_store(default_folder(address), is_lazy=True)
