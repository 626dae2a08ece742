"""What the relay knows of one mailbox: its memory, its servers, and who serves which layer."""

import os
import random
import secrets
import threading
import time
from collections.abc import Iterator, Sequence

import torch
from grpc import StatusCode

from fp4serve_client._bound.commands import Bind, Open
from fp4serve_client._bound.deadlines import DeadlineWatch
from fp4serve_client._cluster.endpoint import Endpoint
from fp4serve_client._cluster.expert_map import ExpertMap
from fp4serve_client._messages import errors
from fp4serve_client._relay.attachment import Attachment
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.mailbox import LAYOUT, PAGE_BYTES, SLOTS, ControlPage
from fp4serve_proto.wire.shared import HostMemory

_CPU = torch.device("cpu")
_CLIENT = secrets.token_hex(8)
_GRACE_SECONDS = 0.25  # A call that is being forwarded has a better error to report.
_REFUSAL_SECONDS = 5.0  # A server that would not take the mailbox is asked again after this long.
_WRONG_WEIGHTS = StatusCode.NOT_FOUND, StatusCode.FAILED_PRECONDITION
_QUARANTINE_SECONDS = 1.0  # A dead server's last kernels may outlast its socket.


class RelayedMailbox:
    """Only the controller's thread changes the attachments and the assignments."""

    def __init__(self, spec: Open, descriptors: Sequence[int], changed: threading.Event) -> None:
        control, payloads, relay = self._descriptors = descriptors
        self.spec = spec
        self._control = HostMemory(_CPU, PAGE_BYTES, control)
        self.page = ControlPage(self._control)
        self.own = HostMemory(_CPU, spec.relay_areas.nbytes, relay)
        self.payloads = None if spec.device_proof else HostMemory(_CPU, spec.memory_bytes, payloads)
        self.bindings: dict[int, Bind] = {}
        self.watch = DeadlineWatch(self.page, self.bindings, _GRACE_SECONDS)
        self.refused = [0] * SLOTS  # Each slot has the id of the last call that a server refused.
        self.attachments: dict[str, Attachment] = {}  # by the server's instance
        self.servers: dict[int, list[Attachment | None]] = {}  # It has each binding's, by part.
        self.outdated: set[Attachment] = set()  # These no longer hold a layer that they were given.
        self._changed = changed

    def add(self, binding: Bind) -> None:
        unserved: list[Attachment | None] = [None] * binding.layer.parts
        self.servers = {binding.id: unserved, **self.servers}
        self.bindings[binding.id] = binding

    def is_served(self, binding: int) -> bool:
        return all(attachment and attachment.is_usable for attachment in self.servers[binding])

    def is_all_served(self) -> bool:
        return all(map(self.is_served, self.servers))

    def attach(self, endpoint: Endpoint, info: pb.InfoResponse) -> Attachment | None:
        """Return the attachment to a server, which is made the first time if a lane is free."""
        if attachment := self.attachments.get(info.instance):
            return attachment
        taken = {it.lane for it in self.attachments.values() if not it.refusal}
        lane = min(set(range(self.spec.areas.lanes)) - taken, default=None)
        if lane is None:
            return None
        attachment = self.attachments[info.instance] = Attachment(endpoint, lane, self._on_event)
        attach = pb.Attach(layout=LAYOUT, lane=lane, client=_CLIENT, **self.spec.areas._asdict())
        attach.memory_bytes, attach.device_proof = self.spec.memory_bytes, self.spec.device_proof
        attachment.attach(info, attach, self._descriptors[:2])
        return attachment

    def assign(self, expert_map: ExpertMap, local: set[str]) -> None:
        """Give each part that has no server one of those that hold it, and tell the servers."""
        self._forget_departed()
        for id, servers in self.servers.items():
            layer = self.bindings[id].layer
            for part, attachment in enumerate(servers if layer.lanes else ()):
                if not (attachment and attachment.is_usable):
                    holders = expert_map.holders_of(layer.name, layer.part_versions[part])
                    attachments = [
                        self.attach(*it) for it in holders.items() if it[1].instance in local
                    ]
                    servers[part] = self._choose([it for it in attachments if it and it.is_usable])
        for attachment in self.attachments.values():
            attachment.bind(pb.Bindings(bindings=self._bindings_of(attachment)))

    def unassign(self, attachment: Attachment) -> None:
        for servers in self.servers.values():
            servers[:] = [None if each is attachment else each for each in servers]
        attachment.bind(pb.Bindings())
        self._changed.set()

    def discard(self) -> None:
        for attachment in self.attachments.values():
            attachment.discard()
        for memory in filter(None, (self._control, self.own, self.payloads)):
            memory.close()
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _forget_departed(self) -> None:
        now = time.monotonic()
        for instance, attachment in list(self.attachments.items()):
            delay = _REFUSAL_SECONDS if attachment.refusal else _QUARANTINE_SECONDS
            if attachment.closed_at is not None and now > attachment.closed_at + delay:
                del self.attachments[instance]

    def _choose(self, attachments: list[Attachment]) -> Attachment | None:
        """One replica gets all of a mailbox's calls, and clients spread at random."""
        in_use = [
            it for it in attachments if any(it in servers for servers in self.servers.values())
        ]
        return random.choice(in_use or attachments) if attachments else None

    def _bindings_of(self, attachment: Attachment) -> Iterator[pb.Bindings.Binding]:
        for id, servers in self.servers.items():
            if attachment in servers:
                layer, part = self.bindings[id].layer, servers.index(attachment)
                yield pb.Bindings.Binding(
                    id=id,
                    layer=layer.name,
                    version=layer.part_versions[part],
                    hidden_size=layer.hidden,
                    input_scale=layer.input_scale,
                    part=part,
                    parts=layer.parts,
                )

    def _on_event(self, attachment: Attachment, refused: pb.ComputeResponse | None) -> None:
        if refused:
            slot = refused.id % SLOTS
            self.refused[slot] = max(self.refused[slot], refused.id)
            if errors.from_failure(refused.failure).code in _WRONG_WEIGHTS:
                self.outdated.add(attachment)
        self._changed.set()
