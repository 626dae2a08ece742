"""vLLM mixes these methods into each worker, so that a test can look inside it."""

import copy
import gc
import time
from pathlib import Path
from unittest import mock

import cpu_gaps
from vllm.config import parallel, set_current_vllm_config
from vllm.model_executor.model_loader import get_model

cpu_gaps.fill()  # This is the one module of ours that every worker imports.


class Probes:
    def layers_in_vllm(self):
        """Returns the numbers of the layers for which vLLM itself holds routed experts."""
        names = [name for name, _ in self.get_model().named_parameters()]
        return sorted({int(name.split(".")[2]) for name in names if ".w13_" in name})

    def experts_on_our_kernels(self):
        """Returns the ids in each layer that has been prepared in this process."""
        gc.unfreeze()  # vLLM hides what it has loaded from the collector.
        held = (it for it in gc.get_objects() if type(it).__name__ == "PreparedLayer")
        return [list(layer.experts) for layer in held]

    def pause_in_shared_experts(self, flag):
        """Their next run makes this file, and goes on when it has been deleted."""

        def pause(*_):
            hook.remove()
            Path(flag).touch()
            while Path(flag).exists():
                time.sleep(0.01)

        hook = self.get_model().model.layers[1].mlp.shared_experts.register_forward_hook(pause)

    def skip_attention(self):
        for layer in self.get_model().model.layers:
            layer.self_attn.forward = lambda hidden_states, positions: hidden_states * 0

    def intermediate_size_in_vllm(self):
        return self.get_model().model.layers[1].mlp.experts.moe_config.intermediate_size

    def all2all_backend_on_a_b200(self):
        with (
            mock.patch.object(parallel, "_is_hgx_b200_or_b300", return_value=True, create=True),
            mock.patch("vllm.utils.flashinfer.has_flashinfer_nvlink_one_sided", return_value=True),
        ):
            options = {"enable_expert_parallel": True, "distributed_executor_backend": "mp"}
            return parallel.ParallelConfig(**options).all2all_backend

    def refusal_of(self, section, settings):
        """Loads the model again with other settings, since a CPU would not start with them."""
        config = copy.copy(self.vllm_config)
        changed = copy.copy(getattr(config, section))
        (changed if isinstance(changed, dict) else vars(changed)).update(settings)
        setattr(config, section, changed)
        try:
            with set_current_vllm_config(config):
                get_model(vllm_config=config)
        except ValueError as error:
            return str(error)
        return "It was accepted."
