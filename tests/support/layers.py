"""Builds test layers and their references, sharing no code with a backend or the quantiser."""

import math

import torch

from fp4serve_kernels import MoELayer, NVFP4Tensor, quantize
from tests.support.reference import E2M1, E4M3, values


def random_layer(experts, hidden, inner, *, fp4=False, biases=False, device="cpu", **config):
    """Values stay near 1. Global scales differ by matrix, and input scales by expert."""

    def matrices(n, k):
        sizes = torch.rand(experts, 1, 1, device=device) + 0.5
        return quantize(torch.randn(experts, n, k, device=device) * sizes / math.sqrt(k))

    parts = {"up": matrices(inner, hidden), "down": matrices(hidden, inner)}
    if config.get("activation") != "relu2":
        parts["gate"] = matrices(inner, hidden)
    if biases:
        parts |= {f"{name}_bias": torch.randn(w.shape[:2]) / 2 for name, w in parts.items()}
    if fp4:
        parts["input_scale"] = (torch.rand(experts) + 1) * 6 / 2688
        parts["down_input_scale"] = (torch.rand(experts) + 1) * 40 / 2688
    return MoELayer(**parts | config)


def format_of(fp4):
    """Return `prepare`'s `activations`. Its default is FP4 only on a B200."""
    return "fp4" if fp4 else "16bit"


def identity(global_scale=1.0, experts=1):
    return NVFP4Tensor(
        quantize(torch.eye(16).expand(experts, 16, 16) * 6, 1.0).data & 0x22,  # 6 becomes 1
        torch.ones(experts, 16, 1),
        global_scale,
    )


def identity_layer(experts=1, **changes):
    same = identity(experts=experts)
    return MoELayer(**{"gate": same, "up": same, "down": same} | changes)


def random_routing(tokens, experts, top_k, first=0):
    weights, ids = torch.rand(tokens, experts).topk(top_k)
    return ids + first, weights


def random_call(tokens, layer, top_k=2, device="cpu"):
    experts, _, hidden = layer.up.shape
    routing = random_routing(tokens, experts, top_k, layer.first_expert)
    return [tensor.to(device) for tensor in (torch.randn(tokens, hidden).bfloat16(), *routing)]


def nearest(magnitudes, table):
    """Return the closest entry of an ascending table. Ties go to the even index."""
    table = table.to(magnitudes.device)
    above = torch.bucketize(magnitudes.double(), table).clamp(1, len(table) - 1)
    lean = magnitudes.double() - (table[above - 1] + table[above]) / 2
    return table[torch.where(lean == 0, above - above % 2, above - (lean < 0).long())]


def through_fp4(x, scale):
    """Return the quantised rows in float64. The rule's own arithmetic is float32."""
    scale = torch.as_tensor(scale, dtype=torch.float32).to(x.device)
    blocks, gain = x.float().unflatten(-1, (-1, 16)), 1 / scale
    largest = blocks.abs().amax(-1, keepdim=True)
    step = nearest(gain * (largest * (1 / 6)), E4M3[:127]).float()
    scaled = blocks * torch.where(step == 0, 0, 1 / (step * (1 / gain)))
    rounded = nearest(scaled.abs(), E2M1[:8]) * scaled.sign() * step * scale.double()
    return torch.where(largest.isfinite(), rounded, torch.nan).flatten(-2)


def activate(layer, gate, up):
    limit = layer.limit or (7 if layer.activation == "swiglu_oai" else math.inf)
    if layer.activation == "relu2":
        return torch.relu(up) ** 2
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    match layer.activation:
        case "swiglu":
            return gate / (1 + torch.exp(-gate)) * up
        case "swiglu_oai":
            return gate / (1 + torch.exp(-(layer.alpha or 1.702) * gate)) * (up + 1)
        case "geglu":
            return gate / 2 * (1 + torch.erf(gate / math.sqrt(2))) * up
        case "geglu_tanh":
            inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
            return gate / 2 * (1 + torch.tanh(inner)) * up


class LayerOutput:
    """Computes a layer's output in float64, rounding only where the layer is defined to round."""

    def __init__(self, layer, x, ids, weights, activations="auto"):
        self.fp4 = activations != "16bit" and layer.input_scale is not None
        self.dtype = torch.bfloat16 if isinstance(x, NVFP4Tensor) else x.dtype
        device, experts = layer.up.device, layer.up.shape[0]
        rows, ids, weights = values(x).to(device), ids.to(device), weights.to(device).double()
        if self.fp4 and not isinstance(x, NVFP4Tensor):
            if layer.router_weight_on_input and ids.shape[1] == 1:
                rows, weights = rows * weights, torch.ones_like(weights)
            rows = through_fp4(rows, torch.as_tensor(layer.input_scale).max())

        def project(name, expert, inputs):
            w, bias = getattr(layer, name), getattr(layer, f"{name}_bias")
            offset = 0 if bias is None else bias[expert].to(inputs)
            return None if w is None else inputs @ values(w[expert]).T + offset

        self.exact = torch.zeros_like(rows)
        for expert in (ids[ids >= 0].unique() - layer.first_expert).tolist():
            tokens, slots = torch.where(ids == layer.first_expert + expert)
            factor = weights[tokens, slots, None]
            before, after = (factor, 1) if layer.router_weight_on_input else (1, factor)
            gate, up = (project(name, expert, rows[tokens] * before) for name in ("gate", "up"))
            inner = activate(layer, gate, up).to(self.dtype).double()
            if self.fp4:
                scales = torch.as_tensor(layer.down_input_scale).flatten().expand(experts)
                inner = through_fp4(inner, scales[expert])
            output = project("down", expert, inner).to(self.dtype).double()
            self.exact.index_add_(0, tokens, output * after)

    def errors(self, out):
        """Return each token's relative L2 error."""
        assert out.shape == self.exact.shape
        distance = (out.to(self.exact) - self.exact).norm(dim=1)
        return distance / self.exact.norm(dim=1).clamp(min=1e-300)

    def check(self, out, label=""):
        """A float32 sum may round the other way, so a token may be off by an ulp of 16 bits.

        With FP4 activations that now and then changes a code, which costs its token far more.
        """
        errors = self.errors(out)
        ulp = max(torch.finfo(self.dtype).eps, torch.finfo(out.dtype).eps)
        off = int((~(errors <= ulp)).sum())
        assert off <= (len(out) // 10 if self.fp4 else 0), f"{label}: {off} tokens, {errors.max()}"
        assert (errors < 0.1).all(), f"{label}: {errors.max()}"
