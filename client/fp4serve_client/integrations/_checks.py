"""Checks that a layer computes what the module that it replaces would have."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp4serve_client._messages.types import LayerInfo, WeightsInfo
from fp4serve_kernels.runtime import apply_activation, check_activation
from fp4serve_proto.checkpoints.identity import Identity, Scheme, describe_model

# Two ways to write one function differ by float32's rounding. The two GELUs differ by 5e-4.
_TOLERANCE = 2e-5


class Module(NamedTuple):
    """Describes the routed experts of one layer, as the engine has built them."""

    path: str
    shape: tuple[int, int, int]  # (E, I, H)
    router_weight_on_input: bool
    activate: Callable[[Tensor, Tensor], Tensor]  # It takes float32 columns of gate and up.
    is_padded: bool = False  # The engine has rounded I up, so that it divides between its ranks.


def activation_function(
    name: str, limit: float | None, alpha: float | None
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the function that a `MoELayer` with these arguments applies to gate and up."""
    activation = check_activation(name, limit, alpha)
    return lambda gate, up: apply_activation(
        activation, torch.cat([gate, up], dim=1) if activation.gated else up
    )


def check_served(held: WeightsInfo, module: Module, checkpoint: Identity, where: str) -> None:
    """`where` names the layer and its server. The check that may read files comes last."""
    if held.layer is None:
        raise ValueError(f"{where} is a weight set, not a layer: upload a MoELayer")
    check_computes(held.shape, held.layer, module, where)
    if held.read_only:
        _check_loaded(held, checkpoint, where)
    elif held.revision != checkpoint.whole_digest(Scheme.of(held.revision or "")):
        label = f"as revision {held.revision!r}" if held.revision else "without a revision"
        raise ValueError(
            f"{where} was uploaded {label}, so nothing shows that it is from {checkpoint}. If it "
            f"is, upload it with revision={checkpoint.whole_digest()!r}"
        )


def check_computes(shape: tuple[int, ...], layer: LayerInfo, module: Module, where: str) -> None:
    experts, inner, hidden = module.shape
    needed = experts, min(inner, shape[1]) if module.is_padded else inner, hidden
    _check_shape(shape, layer.first_expert, needed, where)
    _check_rules(layer, module, where)


def _check_shape(held: tuple[int, ...], first: int, needed: tuple[int, ...], where: str) -> None:
    if held[1:] == needed[1:] and (first or held[0] < needed[0]):
        raise ValueError(
            f"{where} has experts {first} to {first + held[0] - 1}, but the model needs 0 to "
            f"{needed[0] - 1}: give the address of every shard, or start it without --experts"
        )
    if held != needed:
        raise ValueError(
            f"{where} has (E, I, H) = {held}, but the model needs {needed}: "
            "give both the same checkpoint"
        )


def _check_rules(layer: LayerInfo, module: Module, where: str) -> None:
    """Compare the activations by their values, since only its code defines a module's."""
    if layer.router_weight_on_input != module.router_weight_on_input:
        raise ValueError(
            f"{where} has router_weight_on_input={layer.router_weight_on_input}, but the model "
            f"needs {module.router_weight_on_input}: give both the same checkpoint"
        )
    magnitudes = torch.logspace(-1, 5, 25, dtype=torch.float32, device="cpu")  # past any limit
    values = torch.cat([magnitudes, -magnitudes])
    gate, up = torch.cartesian_prod(values, values).split(1, dim=1)
    served = activation_function(layer.activation, layer.limit, layer.alpha)(gate, up)
    own = module.activate(gate.clone(), up.clone())
    # Rounding errors in the gate's factor are multiplied by up.
    is_close = (own - served).abs() <= _TOLERANCE * (served.abs() + up.abs())
    if not is_close.all():
        at = int(is_close.int().argmin())
        details = (f", {name} {v:g}" for name in ("limit", "alpha") if (v := getattr(layer, name)))
        raise ValueError(
            f"{where} computes {layer.activation}{''.join(details)}, but {module.path} has another "
            f"activation function: for gate {gate[at, 0]:.4g} and up {up[at, 0]:.4g} they give "
            f"{served[at, 0]:.6g} and {own[at, 0]:.6g}. Give both the same config"
        )


def _check_loaded(held: WeightsInfo, checkpoint: Identity, where: str) -> None:
    if not held.model:
        raise ValueError(f"{where} has no digest to compare with: upgrade the server")
    scheme = Scheme.of(held.model.digest)
    try:
        own = checkpoint.layer_digest(held.name, scheme)
    except (OSError, ValueError) as error:
        raise ValueError(f"{where} cannot be compared with the checkpoint's: {error}") from None
    if own != held.digest:
        served = describe_model(held.model.name, held.model.revision, held.model.digest)
        what = "files for that layer" if scheme is Scheme.HUB else "experts"
        raise ValueError(
            f"{where} is from {served}, but the model is {checkpoint}, whose {what} differ: "
            "give both the same checkpoint"
        )
