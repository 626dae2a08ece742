"""Experts that the engine reads from its checkpoint, and runs on our kernels in its own process."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fp4serve_client._bound.layer import PendingResult
from fp4serve_client._messages.types import LayerInfo
from fp4serve_client.integrations._checks import Module, check_computes
from fp4serve_client.integrations._experts import WHOLE, ExpertModel, Experts, Share
from fp4serve_kernels import moe, prepare
from fp4serve_kernels.runtime import PADDING, has_fp4_tensor_cores, resolve_device
from fp4serve_proto.checkpoints.identity import Identity
from fp4serve_proto.checkpoints.reader.errors import CheckpointError
from fp4serve_proto.checkpoints.reader.files import CheckpointFiles
from fp4serve_proto.checkpoints.reader.layer_plan import LayerPlan
from fp4serve_proto.checkpoints.reader.loader import read_layer
from fp4serve_proto.checkpoints.reader.options import LoadOptions, Partition
from fp4serve_proto.checkpoints.reader.plan import ModelPlan, make_plan


class LocalModel(ExpertModel):
    is_local = True

    def __init__(self, checkpoint: Identity) -> None:
        super().__init__(checkpoint)
        self._folder = str(checkpoint.fetch_experts())
        self._plans: dict[Share, ModelPlan] = {}
        self._available = {layer.name for layer in self._plan_for(WHOLE).layers}

    def __str__(self) -> str:
        return "in this process"

    def bind(self, module: Module, name: str, share: Share = WHOLE) -> Experts:
        """Each rank takes a run of the experts."""
        plan = self._plan_for(share)
        layer = next(each for each in plan.layers if each.name == name)
        config = layer.expert_config
        rules = LayerInfo(
            activation=config.activation,
            limit=config.limit,
            alpha=config.alpha,
            activations=layer.activations,
            input_scale=None,
            router_weight_on_input=config.family.router_weight_on_input,
            first_expert=0,
        )
        check_computes(layer.shape[:3], rules, module, f"{name} in {self._folder}")
        assert plan.files
        return _LocalExperts(layer, plan.files)

    def check(self) -> None:
        """A local call that fails raises by itself."""

    def recover(self) -> None:
        """No failure outlasts its call."""

    def _plan_for(self, share: Share) -> ModelPlan:
        if share not in self._plans:
            options = LoadOptions(
                expert_partition=Partition(*share),
                has_fp4_tensor_cores=has_fp4_tensor_cores(resolve_device("auto")),
            )
            with _reading(self._folder):
                plan = self._plans[share] = make_plan(self._folder, options)
                plan.faults.raise_any(self._folder)
        return self._plans[share]

    def _check_may_stay(self, name: str) -> None:
        """The reader skips only what is not NVFP4, which is the engine's own business."""


class _LocalExperts(Experts):
    def __init__(self, plan: LayerPlan, files: CheckpointFiles) -> None:
        super().__init__(plan.name)
        self._plan = plan
        self._files = files
        self._is_whole = len(plan.experts) == plan.shape.experts
        self._first, self._last = plan.experts[0], plan.experts[-1]

    def place(self, device: torch.device) -> None:
        with _reading(self.name):
            layer = read_layer(self._plan)
            self._files.check_unchanged()
            self._layer = prepare(layer, device)

    def _send(self, x: Tensor, ids: Tensor, weights: Tensor) -> PendingResult:
        if not self._is_whole:
            held = ids.clamp(self._first, self._last)
            ids = held.masked_fill_(held != ids, PADDING)
        result = moe(self._layer, x, ids, weights)
        return PendingResult(lambda: result)


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """An engine builds its model with a GPU as the default device, but files are read on a host."""
    try:
        with torch.device("cpu"):
            yield
    except CheckpointError as error:
        raise ValueError(
            f"{what} cannot run in the engine (any flag below is one of `fp4serve serve`): {error}"
        ) from None
