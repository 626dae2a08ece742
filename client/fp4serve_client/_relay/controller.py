"""Handles the client's commands, and keeps each mailbox attached to the servers of its layers."""

import contextlib
import math
import select
import socket
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import cast

from fp4serve_client._bound import commands
from fp4serve_client._bound.commands import Bind, Find, Open, RelayConfig, ServedLayer
from fp4serve_client._client import Client
from fp4serve_client._cluster.addresses import is_one_server
from fp4serve_client._cluster.connection import ShardedConnection
from fp4serve_client._connection import NO_RESPONSE
from fp4serve_client._messages import Error, errors, uploads
from fp4serve_client._relay.attachment import Attachment, is_on_this_host
from fp4serve_client._relay.mailbox import RelayedMailbox
from fp4serve_client._transport.base import run
from fp4serve_proto.wire.mailbox import MAX_LANES

_TICK_SECONDS = 0.05
_REPAIR_SECONDS = 0.5  # While a part has no server, one is looked for this often.
_REFRESH_TIMEOUT_SECONDS = 10.0


class Controller:
    def __init__(self, config: RelayConfig) -> None:
        addresses, self._transport, credentials = config
        # Only its deadline ends a call's retries, since one failure ends every later call too.
        connect = partial(
            Client, retry_seconds=math.inf, transport=self._transport, credentials=credentials
        )
        self._client = connect(addresses)
        self._cluster = cast("ShardedConnection", self._client._connection)
        self.forwarding_client = self._client
        if is_one_server(addresses):  # One server's client is quicker.
            self.forwarding_client = connect(addresses[0])
        self._local: set[str] = set()  # These instances take mailboxes on this host.
        self.mailboxes: dict[int, RelayedMailbox] = {}  # It is replaced whole, and needs no lock.
        self.changed = threading.Event()
        # These are slow to answer a call. Each comes with the time that its probe may take.
        self.suspects: set[tuple[RelayedMailbox, Attachment, float]] = set()

    def serve(self, client: socket.socket) -> None:
        repaired_at = -math.inf
        with contextlib.suppress(ConnectionError):
            while True:
                if select.select([client], [], [], _TICK_SECONDS)[0]:
                    commands.send(client, self._handle(*commands.receive(client)))
                while self.suspects:
                    self._probe(*self.suspects.pop())
                if time.monotonic() > repaired_at + _REPAIR_SECONDS and self._repair():
                    repaired_at = time.monotonic()

    def _handle(self, command: Find | Open | Bind, descriptors: Sequence[int]) -> object:
        try:
            if isinstance(command, Find):
                return self._find(command)
            if isinstance(command, Open):
                return self._open(command, descriptors)
            return self._bind(command)
        except Error as error:
            return error

    def _find(self, command: Find) -> ServedLayer:
        name = command.layer
        for client in {self._client, self.forwarding_client}:  # Each retries once it has connected.
            run(client._update_pins(command.timeout))
        found = self._cluster.expert_map()
        versions = found.versions_of_parts(name)
        info = found.merged_weights(name)
        if not info.HasField("layer"):
            raise errors.invalid(f"{name!r} is a weight set, and not a layer")
        if command.version:
            found.check_version(name, command.version)
        self._find_local_servers()
        holders = [found.holders_of(name, version).values() for version in versions]
        is_direct = all(any(it.instance in self._local for it in each) for each in holders)
        # A server that is down now may come back on this host.
        lanes = min(len(self._local) + len(found.unreachable), MAX_LANES)
        is_direct = is_direct and len(versions) <= lanes
        if self._transport == "shared" and not is_direct:
            raise errors.precondition(
                f"cannot share memory: not all of {name!r} is on servers that run on this host "
                "with --socket"
            )
        layer = info.layer
        return ServedLayer(
            name=name,
            version=info.version,
            part_versions=versions,
            hidden=info.shape[-1],
            experts=range(layer.first_expert, layer.first_expert + info.shape[0]),
            input_scale=layer.input_scale,
            router_weight_on_input=layer.router_weight_on_input,
            lanes=lanes if is_direct else 0,
        )

    def _find_local_servers(self) -> None:
        if self._transport in ("auto", "shared"):
            infos = [held.info for held in self._cluster.expert_map().reachable.values()]
            self._local = {
                info.instance
                for info in infos
                if info.instance in self._local or (info.mailbox_path and is_on_this_host(info))
            }

    def _open(self, command: Open, descriptors: Sequence[int]) -> bool:
        mailbox = RelayedMailbox(command, descriptors, self.changed)
        for endpoint, held in self._cluster.expert_map().reachable.items():
            if held.info.instance in self._local:
                mailbox.attach(endpoint, held.info)
        if command.device_proof and any(
            attachment.refusal for attachment in mailbox.attachments.values()
        ):
            mailbox.discard()
            return False
        self.mailboxes = {**self.mailboxes, command.mailbox: mailbox}
        return True

    def _bind(self, command: Bind) -> bool:
        mailbox = self.mailboxes[command.mailbox]
        mailbox.add(command)
        mailbox.assign(self._cluster.expert_map(), self._local)
        self.changed.set()
        if self._transport == "shared" and not mailbox.is_served(command.id):
            refusals = "; ".join(it.refusal for it in mailbox.attachments.values() if it.refusal)
            raise errors.precondition(f"cannot share memory: {refusals or 'a server hung up'}")
        return mailbox.is_served(command.id)

    def _probe(self, mailbox: RelayedMailbox, attachment: Attachment, timeout: float) -> None:
        """A server that is frozen closes no socket, but one that is only busy still answers."""
        try:
            run(attachment.endpoint.call(uploads.INFO, time.monotonic() + timeout))
        except Error as error:
            if error.code in NO_RESPONSE:
                stuck = errors.unavailable(attachment.endpoint.address, "it has stopped responding")
                self._cluster.record(attachment.endpoint, stuck)
                mailbox.unassign(attachment)
                mailbox.assign(self._cluster.expert_map(), self._local)

    def _repair(self) -> bool:
        """Return whether there was anything to repair."""
        for mailbox in self.mailboxes.values():
            while mailbox.outdated:
                mailbox.unassign(mailbox.outdated.pop())
        lacking = [
            mailbox
            for mailbox in self.mailboxes.values()
            if mailbox.spec.areas.lanes and not (mailbox.is_all_served() or mailbox.page.failure())
        ]
        if lacking:
            with contextlib.suppress(Error):
                run(self._cluster.refresh(time.monotonic() + _REFRESH_TIMEOUT_SECONDS))
            self._find_local_servers()
        for mailbox in lacking:
            mailbox.assign(self._cluster.expert_map(), self._local)
        return bool(lacking)
