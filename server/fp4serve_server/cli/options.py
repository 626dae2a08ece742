"""Flags. Each has an environment variable: --max-message-bytes is FP4SERVE_MAX_MESSAGE_BYTES."""

import math
import os
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fp4serve_proto import MAX_MESSAGE_BYTES
from fp4serve_server.checkpoints.share import Share

_MESSAGE_BYTES = {"min": 2 << 20, "max": MAX_MESSAGE_BYTES}  # the least has room for a chunk
LARGEST = 2**63 - 1  # that the protocol can state
_SPAN = re.compile(r" *([0-9]{1,9}) *(?:- *([0-9]{1,9}) *)?")


def flag(name: str, meaning: str, **settings: Any) -> Any:
    return typer.Option(f"--{name}", help=meaning, envvar=_variable(name), **settings)


def safeguard(name: str, meaning: str, **settings: Any) -> Any:
    """A path that must not go missing unnoticed, as it would from a template's unset variable."""

    def as_path(text: str) -> Path:
        if not text:
            raise typer.BadParameter("it is empty")
        return Path(text)

    def refuse_empty_variable(path: Path | None) -> Path | None:
        if path is None and _variable(name) in os.environ:
            raise typer.BadParameter(f"{_variable(name)} is empty: give a path, or unset it")
        return path

    checks = {"parser": as_path, "callback": refuse_empty_variable}
    return flag(name, meaning, metavar="PATH", **checks, **settings)


def _variable(name: str) -> str:
    return "FP4SERVE_" + name.upper().replace("-", "_")


def seconds(name: str, meaning: str, least: float) -> Any:
    def refuse_nan(value: float | None) -> float | None:
        if value is not None and math.isnan(value):
            raise typer.BadParameter("it is not a number")
        return value

    return flag(name, meaning, min=least, max=1_000_000, callback=refuse_nan)


Device = Annotated[
    str, flag("device", "auto, cpu, cuda or cuda:N. Only without a GPU does auto mean cpu.")
]
Kernel = Annotated[
    str | None,
    flag("kernel", "Force a backend, such as sm100, or one kernel. `doctor` lists them."),
]

BatchInvariant = Annotated[
    bool, flag("batch-invariant", "Give a row the same bits whatever it is batched with.")
]


class ActivationFormat(StrEnum):
    AUTO = "auto"
    FP4 = "fp4"
    SIXTEEN_BIT = "16bit"


Activations = Annotated[
    ActivationFormat,
    flag("activations", "What layers give their GEMMs. auto is fp4 where there are input scales."),
]
MaxMessageBytes = Annotated[
    int, flag("max-message-bytes", "Of a unary request, and of its results.", **_MESSAGE_BYTES)
]
BatchBytes = Annotated[
    int, flag("batch-bytes", "Of the rows and results in a batch.", min=1 << 20, max=LARGEST)
]
WorkspaceBytes = Annotated[
    int, flag("workspace-bytes", "Larger calls of a layer run in slices.", min=1 << 20)
]

MODEL_MEANING = "A checkpoint: a folder, a .safetensors file in one, or a Hugging Face id."
Layers = Annotated[str | None, flag("layers", "Only these layers of the model, as in 0-29,31.")]
Experts = Annotated[str | None, flag("experts", "Only this range of experts, as in 0-127.")]


class ShardAxis(StrEnum):
    LAYERS = "layers"
    EXPERTS = "experts"


Shards = Annotated[int | None, flag("shards", "Split the model into so many shares.", min=1)]
Ordinal = Annotated[int | None, flag("ordinal", "Take this share, modulo --shards.", min=0)]
ShardBy = Annotated[ShardAxis, flag("shard-by", "What --shards splits.")]
Quantize = Annotated[
    bool, flag("quantize", "Turn the model's bf16, fp16 and fp32 experts into NVFP4 at load.")
]


def parse_selection(
    layers: str | None, experts: str | None, shards: int | None, ordinal: int | None, by: ShardAxis
) -> dict[str, Any]:
    """The fields of a plan's `Options` that say which part of the model to take."""
    selection: dict[str, Any] = {}
    if layers is not None:
        selection["layers"] = [_parse_span(it, "--layers", "0-29,31") for it in layers.split(",")]
    if experts is not None:
        selection["experts"] = _parse_span(experts, "--experts", "0-127")
    if shards is None and ordinal is None:
        return selection
    if shards is None or ordinal is None:
        raise typer.BadParameter("--shards and --ordinal go together")
    if by is ShardAxis.EXPERTS and experts is not None:
        raise typer.BadParameter("--shards chooses the experts already", param_hint="--experts")
    axis = "expert_share" if by is ShardAxis.EXPERTS else "layer_share"
    return selection | {axis: Share(ordinal % shards, shards)}


def _parse_span(text: str, name: str, example: str) -> range:
    ends = _SPAN.fullmatch(text)
    if not ends or not (span := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
        problem = f"{text!r} is not a number or one rising range, as in {example}"
        raise typer.BadParameter(problem, param_hint=name)
    return span
