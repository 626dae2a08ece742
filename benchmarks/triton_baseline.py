"""Time round trips to Triton Inference Server, the baseline of transport.py.

It needs nvidia-pytriton, tritonclient and numpy 1.x first on PYTHONPATH. It takes the arguments of
`main` as one JSON object, and prints median microseconds as JSON.
"""

import ctypes
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tritonclient.grpc as triton
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Call = Callable[[Bytes], Bytes]

START_SECONDS = 60
WARM_UP_SECONDS = 0.5
CALL_SECONDS = 30
PR_SET_PDEATHSIG = 1
SHARED_MEMORY = Path("/dev/shm")

CONFIG = """
backend: "python"
input {{ name: "request" data_type: TYPE_UINT8 dims: {request_bytes} }}
output {{ name: "response" data_type: TYPE_UINT8 dims: {response_bytes} }}
instance_group {{ kind: KIND_CPU }}
"""
MODEL = """
import numpy as np
import triton_python_backend_utils as backend

response = np.ones({response_bytes}, np.uint8)

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        response[-1] = backend.get_input_tensor_by_name(request, "request").as_numpy()[-1]
        return [backend.InferenceResponse([backend.Tensor("response", response)])]
"""


class PayloadSize(NamedTuple):
    name: str
    request_bytes: int
    response_bytes: int


def write_repository(root: Path, wheel: Path, payloads: list[PayloadSize]) -> None:
    for payload in payloads:
        model = root / "models" / payload.name
        (model / "1").mkdir(parents=True)
        (model / "config.pbtxt").write_text(CONFIG.format(**payload._asdict()))
        (model / "1/model.py").write_text(MODEL.format(**payload._asdict()))
    # The wheel has a stub for each Python, and leaves it to its user to put one in the backend.
    version = sysconfig.get_python_version()
    stubs = wheel / "python_backend_stubs" / version
    (root / "python").mkdir()
    for file in [*(wheel / "backends/python").iterdir(), *stubs.iterdir()]:
        (root / "python" / file.name).symlink_to(file)
    # The stub ignores PYTHONPATH, and takes the packages of whichever python3 is first on PATH.
    venv.create(root, symlinks=True)
    (root / f"lib/python{version}/site-packages/baseline.pth").write_text("\n".join(sys.path))


def environment(root: Path) -> dict[str, str]:
    libpython = [sysconfig.get_config_var("LIBDIR"), f"{sys.base_prefix}/lib"]
    return os.environ | {
        "PATH": f"{root}/bin:{os.getenv('PATH', os.defpath)}",
        "LD_LIBRARY_PATH": ":".join(filter(None, [*libpython, os.getenv("LD_LIBRARY_PATH")])),
        "CUDA_VISIBLE_DEVICES": "",  # The model needs no GPU, and ours may be in use.
        # Our own server tunes malloc like this, to avoid page faults on large messages.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
        "MALLOC_TOP_PAD_": str(64 << 20),
    }


@contextmanager
def serve(payloads: list[PayloadSize], cpus: list[int]) -> Iterator[triton.InferenceServerClient]:
    def confine() -> None:
        os.sched_setaffinity(0, cpus)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)  # Triton dies if we are killed.

    def stop() -> None:
        # A graceful exit takes seconds, and would only remove the backend's regions.
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        for region in SHARED_MEMORY.glob(f"{root.name}*"):
            region.unlink(missing_ok=True)

    wheel = Path(str(distribution("nvidia-pytriton").locate_file("pytriton/tritonserver")))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="triton_baseline_")))
        write_repository(root, wheel.resolve(), payloads)
        command = [
            str(wheel / "bin/tritonserver"),
            f"--model-repository={root}/models",
            f"--backend-directory={root}",
            f"--backend-config=python,shm-region-prefix-name={root.name}",
            f"--grpc-address={host}",
            f"--grpc-port={port}",
            *(f"--allow-{name}=false" for name in ("http", "metrics", "sagemaker", "vertex-ai")),
        ]
        log = stack.enter_context((root / "log").open("w"))
        server = subprocess.Popen(
            command,
            env=environment(root),
            stdout=log,
            stderr=log,
            process_group=0,
            preexec_fn=confine,
        )
        stack.callback(stop)
        # Triton binds its port once the models are loaded. An earlier connection would back off.
        deadline = time.monotonic() + START_SECONDS
        while "Started GRPCInferenceService" not in (output := (root / "log").read_text()):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"Triton did not start:\n{output}")
            time.sleep(0.05)
        yield stack.enter_context(triton.InferenceServerClient(f"{host}:{port}"))


@contextmanager
def stream(client: triton.InferenceServerClient, payload: PayloadSize) -> Iterator[Call]:
    inputs = [triton.InferInput("request", [payload.request_bytes], "UINT8")]
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def call(request: Bytes) -> Bytes:
        inputs[0].set_data_from_numpy(request)
        client.async_stream_infer(payload.name, inputs)
        result = results.get(timeout=CALL_SECONDS)
        if isinstance(result, Exception):
            raise result
        return result.as_numpy("response")

    client.start_stream(lambda result, error: results.put(error or result))
    try:
        yield call
    finally:
        client.stop_stream(cancel_requests=True)


@contextmanager
def shared(client: triton.InferenceServerClient, payload: PayloadSize) -> Iterator[Call]:
    name, request_bytes, response_bytes = payload
    inputs = [triton.InferInput("request", [request_bytes], "UINT8")]
    outputs = [triton.InferRequestedOutput("response")]

    def region(tensor: Any, size: int) -> Bytes:
        # Both sides keep their mappings, so the name can go at once and nothing is left to leak.
        with tempfile.NamedTemporaryFile(dir=SHARED_MEMORY, prefix="triton_baseline_") as file:
            view = np.asarray(np.memmap(file, np.uint8, "w+", shape=size))
            client.register_system_shared_memory(tensor.name(), f"/{Path(file.name).name}", size)
        tensor.set_shared_memory(tensor.name(), size)
        return view

    def call(request: Bytes) -> Bytes:
        request_region[:] = request
        result = client.infer(name, inputs, outputs=outputs)
        return response_region[: result.get_output("response").shape[0]]

    request_region = region(inputs[0], request_bytes)
    response_region = region(outputs[0], response_bytes)
    yield call
    client.unregister_system_shared_memory()


def measure(call: Call, payload: PayloadSize, seconds: float) -> float:
    request = np.random.default_rng(0).integers(256, size=payload.request_bytes, dtype=np.uint8)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        request[-1:] += 1
        began = time.perf_counter()
        response = call(request)
        times.append(time.perf_counter() - began)
        if response.size != payload.response_bytes or response[-1] != request[-1]:
            sys.exit(f"Triton's response to {payload.name} is wrong")
    return 1e6 * float(np.median(times))


def main(
    payloads: list[Any], seconds: float, server_cpus: list[int], client_cpus: list[int]
) -> None:
    if not np.__version__.startswith("1."):
        sys.exit("Triton's Python backend needs numpy 1.x: under numpy 2 its outputs are empty")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding stops the server.
    os.sched_setaffinity(0, client_cpus)  # gRPC's threads start later, and inherit this.
    models = [PayloadSize(*payload) for payload in payloads]
    with serve(models, server_cpus) as client:
        times = {"version": client.get_server_metadata().version, "stream": {}, "shared": {}}
        for payload in models:
            for transport in (stream, shared):
                with transport(client, payload) as call:
                    measure(call, payload, WARM_UP_SECONDS)
                    times[transport.__name__][payload.name] = measure(call, payload, seconds)
    print(json.dumps(times))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
