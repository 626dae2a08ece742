"""The flags that say what `serve` and `inspect` take from a checkpoint."""

import re
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import typer

from fp4serve_proto.checkpoints.reader.options import LoadOptions, Partition, StatedActivation
from fp4serve_server.cli.options import flag

MODEL_HELP = "Read this checkpoint: a folder, a .safetensors file in one, or a Hugging Face id."
_SPAN = re.compile(r" *([0-9]{1,9}) *(?:- *([0-9]{1,9}) *)?")
_PARAMETER = re.compile(r"(limit|alpha)=([0-9]+\.?[0-9]*|\.[0-9]+)")


@dataclass(frozen=True)
class Selection:
    title: ClassVar = "What to take from the checkpoint"

    revision: Annotated[
        str | None, flag("Take this branch, tag or commit of a Hugging Face id.")
    ] = None
    layers: Annotated[str | None, flag("Take only these layers, as in 0-29,31.")] = None
    experts: Annotated[str | None, flag("Take only these experts, as in 0-127.")] = None
    shards: Annotated[int | None, flag("Split the model into this many shards.", min=1)] = None
    ordinal: Annotated[int | None, flag("Take this shard, modulo --shards.", min=0)] = None
    shard_by: Annotated[Literal["layers", "experts"], flag("Choose what --shards splits.")] = (
        "layers"
    )
    quantize: Annotated[bool, flag("Turn bf16, fp16 and fp32 experts into NVFP4 at load.")] = False
    activations: Annotated[
        Literal["auto", "fp4", "16bit"],
        flag("Set the GEMMs' input format. auto is fp4 on a B200, given input scales."),
    ] = "auto"
    expert_activation: Annotated[
        str | None,
        flag(
            "State the function that an unknown model type's experts compute, as in swiglu or "
            "swiglu_oai,limit=7,alpha=1.702.",
            metavar="FUNCTION",
        ),
    ] = None

    def options(self) -> LoadOptions:
        layers = experts = None
        if self.layers is not None:
            layers = [_span(each, "--layers", "0-29,31") for each in self.layers.split(",")]
        if self.experts is not None:
            experts = _span(self.experts, "--experts", "0-127")
        options = LoadOptions(
            layers, experts, self.quantize, self.activations, revision=self.revision
        )
        if self.expert_activation is not None:
            options = options._replace(expert_activation=_activation(self.expert_activation))
        if self.shards is None and self.ordinal is None:
            return options
        if self.shards is None or self.ordinal is None:
            raise typer.BadParameter("--shards and --ordinal go together")
        partition = Partition(self.ordinal % self.shards, self.shards)
        if self.shard_by == "layers":
            return options._replace(layer_partition=partition)
        if experts:
            raise typer.BadParameter("--shards chooses the experts already", param_hint="--experts")
        return options._replace(expert_partition=partition)

    def check_needs_no_model(self) -> None:
        for name in ("revision", "layers", "experts", "shards", "quantize", "expert_activation"):
            if getattr(self, name):
                raise typer.BadParameter(
                    "it needs --model", param_hint=f"--{name.replace('_', '-')}"
                )


def _span(text: str, name: str, example: str) -> range:
    ends = _SPAN.fullmatch(text)
    span = ends and range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    if not span:
        problem = f"{text!r} is not a number or one rising range, as in {example}"
        raise typer.BadParameter(problem, param_hint=name)
    return span


def _activation(text: str) -> StatedActivation:
    """Check only the form. The plan checks the meaning, because that takes importing torch."""
    name, *rest = text.replace(" ", "").split(",")
    matches = map(_PARAMETER.fullmatch, rest)
    parameters = {match[1]: float(match[2]) for match in matches if match}
    if not name.isidentifier() or len(parameters) != len(rest):
        problem = f"{text!r} is not a function and its parameters, as in swiglu,limit=7"
        raise typer.BadParameter(problem, param_hint="--expert-activation")
    return StatedActivation(name, **parameters)
