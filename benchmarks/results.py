"""The raw results of targets.py, and the JSON file that they are saved in."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from fp4serve_server.cli.bench.config import Step
from fp4serve_server.cli.bench.shapes import shapes_of
from fp4serve_server.cli.bench.timing import Measurement

START_UP = Step("start-up", "", "")  # Its times are in seconds, and all others are in µs.
DTYPES = ("bfloat16", "float16")

Rows = dict[str, dict[str, float]]  # times[shape][candidate]

# A step is saved as this until it has run, so that a run that is cut short cannot pass.
NOT_REACHED = Measurement({}, {"the run": "it ended before this step"})


@dataclass
class SavedRun:
    device: str = ""
    steps: dict[Step, Measurement] = field(default_factory=dict)

    @classmethod
    def planned(cls, steps: Iterable[Step]) -> Self:
        return cls(steps=dict.fromkeys(steps, NOT_REACHED))

    @classmethod
    def load(cls, paths: Sequence[Path]) -> Self:
        """A later file replaces whole steps, so that no ratio mixes two runs."""
        results = cls()
        for path in paths:
            saved = json.loads(path.read_text())
            cards = {results.device, saved["device"]} - {""}
            if len(cards) > 1:
                raise ValueError(f"{path} is from another card: {' and '.join(sorted(cards))}")
            results.device = results.device or saved["device"]
            for each in saved["steps"]:
                step = Step(each["part"], each["dtype"], each["shape"])
                measurement = Measurement(each["times"], each["failures"])
                if measurement != NOT_REACHED or step not in results.steps:
                    results.steps[step] = measurement
        return results

    def save(self, path: Path) -> None:
        steps = [step._asdict() | asdict(each) for step, each in self.steps.items()]
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")  # A kill must not leave half a file.
        draft.write_text(json.dumps({"device": self.device, "steps": steps}, indent=1) + "\n")
        draft.replace(path)

    def rows(self, dtype: str, *parts: str) -> Rows:
        wanted = (Step(part, dtype, shape) for part in parts for shape in shapes_of(part))
        return {step.shape: self.steps[step].times for step in wanted if step in self.steps}

    @property
    def failures(self) -> list[str]:
        return [line for step, it in self.steps.items() for line in step.describe(it.failures)]
