"""The modules that stand in for a model's routed experts."""

from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from fp4serve_client.integrations._remote import RemoteLayer, RemoteModel
from fp4serve_kernels.runtime import PADDING


class RemoteExperts(nn.Module):
    def __init__(self, layer: RemoteLayer, num_experts: int) -> None:
        super().__init__()
        self.layer, self.num_experts = layer, num_experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ids = top_k_index.masked_fill(top_k_index == self.num_experts, PADDING)
        return self.layer(hidden_states, ids, top_k_weights)

    def extra_repr(self) -> str:
        return self.layer.name


class RemoteLlama4Moe(Llama4TextMoe):
    """The original gives every expert every token, scaled by a weight that is mostly zero."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def replace_experts(model: nn.Module, remote: RemoteModel) -> None:
    for path, module in list(model.named_modules()):
        parent_path, _, attribute = path.rpartition(".")
        if attribute != "experts" or not (name := remote.find(path)):
            continue
        parent = model.get_submodule(parent_path)
        if llama4 := isinstance(parent, Llama4TextMoe):
            parent.__class__ = RemoteLlama4Moe
        elif not hasattr(module, "is_transposed"):
            raise ValueError(
                f"{path} is a {type(module).__name__}, which does not use transformers' experts "
                "interface: this model is unsupported"
            )
        experts, rows, columns = module.get_parameter("down_proj").shape
        transposed = llama4 or module.is_transposed
        shape = (experts, rows, columns) if transposed else (experts, columns, rows)
        layer = remote.bind(path, name, shape, router_weight_on_input=llama4)
        parent.experts = RemoteExperts(layer, experts)
    remote.check_bound()
