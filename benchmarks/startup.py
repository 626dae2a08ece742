"""Compare the time to start on a checkpoint with another checkout's, with and without digests."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import arguments
import torch
from goals import Figure, report_and_exit
from regression import PACKAGES
from safetensors.torch import save_file

from fp4serve_kernels.runtime import cache_folder, random_nvfp4

MAX_RATIO = 1.05
EXPERTS, HIDDEN, INTERMEDIATE = 128, 2048, 768  # These are Qwen3-30B-A3B's.
SHAPES = {
    "gate": (INTERMEDIATE, HIDDEN),
    "up": (INTERMEDIATE, HIDDEN),
    "down": (HIDDEN, INTERMEDIATE),
}


def write_checkpoint(folder: Path, layers: int) -> None:
    """Write random experts in ModelOpt's layout, with a file for each layer."""
    stacks = {role: random_nvfp4(EXPERTS, *shape) for role, shape in SHAPES.items()}
    weight_map = {}
    for layer in range(layers):
        tensors = {
            f"model.layers.{layer}.mlp.experts.{expert}.{role}_proj.{suffix}": tensor.clone()
            for role, w in stacks.items()
            for expert in range(EXPERTS)
            for suffix, tensor in [
                ("weight", w.data[expert]),
                ("weight_scale", w.scales[expert]),
                ("weight_scale_2", torch.tensor(0.01)),
            ]
        }
        save_file(tensors, folder / f"{layer}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{layer}.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def seconds_to_serve(checkout: Path, model: str, device: str) -> float:
    roots = [*(str(checkout / package) for package in PACKAGES), os.environ.get("PYTHONPATH", "")]
    command = [sys.executable, "-m", "fp4serve_server", "serve", "--model", model]
    command += ["--device", device, "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(roots)}
    began = time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        if not (server.stdout and server.stdout.readline()):
            sys.exit(f"the server of {checkout} did not start")
        seconds = time.perf_counter() - began
        server.terminate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("baseline", type=Path, help="Compare with the checkout in this folder.")
    add("--device", default="cuda", help="Run the servers on this device.")
    add("--layers", type=int, default=16, help="Write this many layers, of 340 MB each.")
    add("--rounds", type=int, default=5, help="Time this many starts of each kind.")
    args = arguments.parse(parser)
    ours, digests = Path(__file__).resolve().parents[1], cache_folder() / "digests"
    kinds = {"baseline": args.baseline.resolve(), "first": ours, "cached": ours}
    times: dict[str, list[float]] = {kind: [] for kind in kinds}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), args.layers)
        kept = set(digests.glob("*"))
        for _ in range(1 + args.rounds):  # The first round builds, self-tests and autotunes.
            for kind, checkout in kinds.items():
                times[kind].append(seconds_to_serve(checkout, folder, args.device))
            for entry in set(digests.glob("*")) - kept:
                entry.unlink()
    for kind, each in times.items():
        print(f"{kind:9}", *(f"{seconds:.2f}" for seconds in each[1:]), "s")
    ratio = median(times["cached"][1:]) / median(times["baseline"][1:])
    report_and_exit(
        [Figure("start with cached digests over baseline", ratio, MAX_RATIO, "at most")]
    )


if __name__ == "__main__":
    main()
