"""Calls to one server, sent again while it is busy or away."""

import asyncio
import os
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, get_args

import grpc
from torch import Tensor

from fp4serve_client import records
from fp4serve_client.backoff import Backoff
from fp4serve_client.credentials import Credentials
from fp4serve_client.errors import Error
from fp4serve_client.links.choice import Links, Transport
from fp4serve_client.links.deadlines import deadline_after
from fp4serve_client.links.replies import Answer
from fp4serve_client.links.unary import Question
from fp4serve_client.records import Report
from fp4serve_client.requests import Request

TIMEOUT = 60.0

_Subject = TypeVar("_Subject")
_Reply = TypeVar("_Reply")


class Connection:
    """All of a client but its methods. It closes when it is dropped."""

    def __init__(
        self,
        address: str,
        transport: Transport,
        on_report: Callable[[Report], object] | None,
        credentials: Credentials | None,
        retry_seconds: float,
    ) -> None:
        if transport not in get_args(Transport):
            raise ValueError(f"transport is {transport!r}, not one of {get_args(Transport)}")
        if not retry_seconds >= 0:
            raise ValueError(f"retry_seconds is {retry_seconds}: it must be 0 or more")
        self._links = links = Links(address, transport, credentials or Credentials())
        self._carrier = links.unary if transport == "unary" else links
        self._on_report, self._retry_seconds = on_report, retry_seconds
        self.close = weakref.finalize(self, links.close)

    def ask(self, method: str, make: Callable[[], object], timeout: float | None) -> Any:
        return self._retrying(self._links.unary.ask, Question(method, make), timeout)

    async def ask_async(
        self, method: str, make: Callable[[], object], timeout: float | None
    ) -> Any:
        question = Question(method, make)
        return await self._retrying_async(self._links.unary.ask_async, question, timeout)

    def compute(self, request: Request, timeout: float | None) -> list[Tensor]:
        return self._results(request, self._retrying(self._carrier.call, request, timeout))

    async def compute_async(self, request: Request, timeout: float | None) -> list[Tensor]:
        answer = await self._retrying_async(self._carrier.call_async, request, timeout)
        return self._results(request, answer)

    def _retrying(
        self, attempt: Callable[[_Subject, float], _Reply], subject: _Subject, timeout: float | None
    ) -> _Reply:
        deadline, backoff = self._deadline(timeout), None
        while True:
            try:
                return attempt(subject, deadline)
            except Error as error:
                backoff = backoff or Backoff(deadline, self._retry_seconds)
                if not (pause := backoff.pause_after(error, self._links.unary.has_met_server)):
                    raise
            time.sleep(pause)

    async def _retrying_async(
        self,
        attempt: Callable[[_Subject, float], Awaitable[_Reply]],
        subject: _Subject,
        timeout: float | None,
    ) -> _Reply:
        deadline, backoff = self._deadline(timeout), None
        while True:
            try:
                return await attempt(subject, deadline)
            except Error as error:
                backoff = backoff or Backoff(deadline, self._retry_seconds)
                if not (pause := backoff.pause_after(error, self._links.unary.has_met_server)):
                    raise
            await asyncio.sleep(pause)

    def _deadline(self, timeout: float | None) -> float:
        if self._links.process != os.getpid():  # or it would take its parent's answers
            message = "this client was made before a fork: make one in each process"
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, message)
        return deadline_after(timeout)

    def _results(self, request: Request, answer: Answer) -> list[Tensor]:
        transport, heard, tensors = answer
        for index, (home, _, columns) in enumerate(request.form.outputs):
            if isinstance(columns, str):
                self._links.columns[columns] = heard[0].results[index].shape[1]
            if not (rows := request.parts[home]).is_cpu:
                tensors[index] = tensors[index].to(rows.device)
        if self._on_report:
            self._on_report(records.report(heard, transport))
        return tensors
