"""One layer of IBM's Granite 3.1 MoE (Apache-2.0), quantised by us and kept in the cache."""

import hashlib
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fp4serve_kernels import NVFP4Tensor, quantize
from fp4serve_kernels._native.build import library_path
from fp4serve_kernels._nvfp4 import formats
from tests.support.manual import GRANITE

PROJECTIONS = ["input_linear", "output_linear"]


def quantised(projection):
    """Return the 32 quantised experts of layer 12, and the first one's original weights."""
    quantiser = hashlib.sha256(Path(formats.__file__).read_bytes()).hexdigest()[:8]
    path = library_path().with_name(f"granite-{projection}-{quantiser}.safetensors")
    if not path.exists():
        with safe_open(_download(), "pt") as model:
            dense = model.get_tensor(f"model.layers.12.block_sparse_moe.{projection}.weight")
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({**vars(quantize(dense)), "first": dense[0].clone()}, path)
    tensors = load_file(path)
    first = tensors.pop("first")
    return NVFP4Tensor(**tensors), first


def _download():
    from huggingface_hub import hf_hub_download

    return hf_hub_download(GRANITE, "model.safetensors")
