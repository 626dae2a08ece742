"""The client of release 0.1.0, taken from git's history, works against today's server."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.layers import LayerOutput, random_call, random_layer
from tests.support.manual import ROOT
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, serving

RELEASE = "8dd632e"
PACKAGES = ("client", "kernels", "proto")
PROGRAM = """if 1:
    import asyncio, sys, torch
    import fp4serve_client
    from fp4serve_client import AsyncClient, Client, Error

    address, folder, *transports = sys.argv[1:]
    assert fp4serve_client.__file__.startswith(folder)
    w, layer, a, call = torch.load(f"{folder}/inputs.pt")

    async def call_async(transport):
        async with AsyncClient(address, transport=transport) as client:
            return await client.moe("layer", *call)

    results = {}
    for transport in transports:
        reports = []
        with Client(address, transport=transport, on_report=reports.append) as client:
            client.put_weights("w", w)
            client.put_weights("layer", layer)
            names = [each.name for each in client.list_weights()]
            gemms = [client.grouped_gemm(a, weights, [5, 2]) for weights in ("w", "w", w)]
            pairs = client.gemm_batch([(a, ("w", 1)), (a, w[1])])
            layers = [client.moe("layer", *call) for _ in range(5)]
            layers.append(asyncio.run(call_async(transport)))
            client.delete_weights("w")
            try:
                client.grouped_gemm(a, "w", [5, 2])
            except Error as error:
                refusal = error.code.name
            outs = [[out.clone() for out in each] for each in (gemms, pairs, layers)]
        results[transport] = names, refusal, {each.transport for each in reports}, *outs
    torch.save(results, f"{folder}/results.pt")
"""


def test_every_call_on_every_transport(device, tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, *PACKAGES], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} in git's history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    w, layer, a = random_nvfp4(2, 24, 32), random_layer(4, 32, 16), random_rows(7, 32, FP4)
    call = random_call(5, layer)
    torch.save((w, layer, a, call), tmp_path / "inputs.pt")
    roots = [*(str(tmp_path / package) for package in PACKAGES), os.environ["PYTHONPATH"]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(roots)}
    with serving(device) as server:
        command = [sys.executable, "-c", PROGRAM, server.address, tmp_path, *TRANSPORTS]
        subprocess.run(command, env=environment, check=True)

    results = torch.load(tmp_path / "results.pt", weights_only=False)
    assert list(results) == TRANSPORTS
    for transport, (names, refusal, used, gemms, pairs, layers) in results.items():
        assert (names, refusal, used) == (["layer", "w"], "NOT_FOUND", {transport})
        for out in gemms:
            Product(a, w, [5, 2]).check(out)
        for out in pairs:
            Product(a, w[1], [7]).check(out)
        for out in layers:
            LayerOutput(layer, *call).check(out)
