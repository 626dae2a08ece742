"""Calls to one server, sent again while it is busy or away."""

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

import grpc
from torch import Tensor

from fp4serve_client._backoff import retrying, retrying_async
from fp4serve_client._links.choice import Links, Transport
from fp4serve_client._links.credentials import Credentials
from fp4serve_client._links.deadlines import deadline_after
from fp4serve_client._links.unary import Question
from fp4serve_client._messages import records
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.records import Report
from fp4serve_client._messages.replies import Answer
from fp4serve_client._messages.requests import Request
from fp4serve_kernels.runtime import describe

TIMEOUT = 60.0


@dataclass(frozen=True)
class Settings:
    """A client's options."""

    transport: Transport
    on_report: Callable[[Report], object] | None
    credentials: Credentials
    retry_seconds: float

    def __post_init__(self) -> None:
        if self.transport not in get_args(Transport):
            raise ValueError(f"transport is {self.transport!r}, not one of {get_args(Transport)}")
        if not (self.on_report is None or callable(self.on_report)):
            raise TypeError(f"on_report must be a function, not {describe(self.on_report)}")
        if not isinstance(self.credentials, Credentials):
            raise TypeError(
                f"credentials must be Credentials, not {describe(self.credentials)}: "
                "a token goes in Credentials(token=...)"
            )
        if not isinstance(self.retry_seconds, Real):
            raise TypeError(f"retry_seconds must be a number, not {describe(self.retry_seconds)}")
        if not self.retry_seconds >= 0:
            raise ValueError(f"retry_seconds is {self.retry_seconds}: it must be 0 or more")


def deadline_in(process: int, timeout: float | None) -> float:
    """For a call by a client that this process made."""
    if process != os.getpid():  # or it would take its parent's answers
        message = "this client was made before a fork: make one in each process"
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)
    return deadline_after(timeout)


class Connection:
    """All of a client but its methods. It closes when it is dropped.

    Args:
        authority: the name that the address was found under, which a certificate has to show.
    """

    def __init__(self, address: str, settings: Settings, authority: str | None = None) -> None:
        self.links = links = Links(address, settings.transport, settings.credentials, authority)
        self.carrier = links.unary if settings.transport == "unary" else links
        self._address, self._on_report = address, settings.on_report
        self._patience = settings.retry_seconds, lambda: links.unary.has_met_server
        self.close = weakref.finalize(self, links.close)

    def ask(self, method: str, make: Callable[[], object], timeout: float | None) -> Any:
        question, deadline = Question(method, make), deadline_in(self.links.process, timeout)
        return retrying(self.links.unary.ask, question, deadline, *self._patience)

    async def ask_async(
        self, method: str, make: Callable[[], object], timeout: float | None
    ) -> Any:
        question, deadline = Question(method, make), deadline_in(self.links.process, timeout)
        return await retrying_async(self.links.unary.ask_async, question, deadline, *self._patience)

    def compute(self, request: Request, timeout: float | None) -> list[Tensor]:
        deadline = deadline_in(self.links.process, timeout)
        answer = retrying(self.carrier.call, request, deadline, *self._patience)
        return self.results(request, answer)

    async def compute_async(self, request: Request, timeout: float | None) -> list[Tensor]:
        deadline = deadline_in(self.links.process, timeout)
        answer = await retrying_async(self.carrier.call_async, request, deadline, *self._patience)
        return self.results(request, answer)

    def results(self, request: Request, answer: Answer) -> list[Tensor]:
        transport, heard, tensors = answer
        for index, (home, _, columns) in enumerate(request.form.outputs):
            if isinstance(columns, str):
                self.links.columns[columns] = heard[0].results[index].shape[1]
            if not (rows := request.parts[home]).is_cpu:
                tensors[index] = tensors[index].to(rows.device)
        if self._on_report:
            self._on_report(records.report(heard, transport, self._address))
        return tensors
