"""What became of a kernel's trials."""

from enum import StrEnum
from typing import NamedTuple


class SelfTestOutcome(StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"
    UNLOADABLE = "unloadable"
    UNTESTED = "untested"  # the trials could not run, through no fault of the kernel's


class SelfTestResult(NamedTuple):
    outcome: SelfTestOutcome
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.outcome} ({self.detail})" if self.detail else self.outcome
