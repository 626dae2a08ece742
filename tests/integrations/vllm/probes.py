"""vLLM mixes these methods into each worker, so that a test can look inside it."""

import copy
import gc
import time
from pathlib import Path

import cpu_gaps
from vllm.config import set_current_vllm_config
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

    def refusal_of(self, setting, value):
        """Loads the model again with one setting changed, since a CPU would not start with it."""
        config = owner = copy.copy(self.vllm_config)
        *sections, field = setting.split(".")
        for section in sections:
            setattr(owner, section, copy.copy(getattr(owner, section)))
            owner = getattr(owner, section)
        assert hasattr(owner, field)
        setattr(owner, field, value)
        try:
            with set_current_vllm_config(config):
                get_model(vllm_config=config)
        except ValueError as error:
            return str(error)
        return "It was accepted."
