"""What programs and dashboards rely on. Lines are added to pinned.txt, and never changed."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import tomllib
from pathlib import Path
from typing import get_args

import grpc
import pytest
import torch
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

from fp4serve_client import Client, Credentials, Error, NVFP4Tensor
from fp4serve_kernels._moe.layer import ACTIVATIONS
from fp4serve_server import cli
from fp4serve_server.cli.options import UNITS
from fp4serve_server.limits import GPU_HANG_SECONDS
from tests.support.checkpoints import DATA
from tests.support.helm import CHART
from tests.support.inputs import random_nvfp4
from tests.support.layers import random_call, random_layer
from tests.support.manual import ROOT
from tests.support.server import fp4serve, get, probe, serving

PINNED = Path(__file__).with_name("pinned.txt").read_text().splitlines()
# Only `prepare` makes these, and the rest of their attributes are the package's own.
OPAQUE = {
    "PreparedWeights": {"shape", "device", "nbytes", "batch_invariant"},
    "PreparedLayer": {"shape", "device", "nbytes", "batch_invariant", "experts", "activations"},
}
# Only the client makes these, so they may gain fields.
RECORDS = (
    "BoundLayer",
    "ExcludedKernel",
    "LayerInfo",
    "Limits",
    "ModelInfo",
    "PendingResult",
    "Report",
    "ServerInfo",
    "Timings",
    "WeightsInfo",
)
# Our other packages import these, but users may not.
INTERNAL = (
    "fp4serve_kernels.runtime",
    "fp4serve_proto.checkpoints",
    "fp4serve_proto.secret_files",
    "fp4serve_proto.wire",
)
NAMED_LABELS = ("input", "operation", "resource", "stage", "state")
PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__getitem__")


def check(kind, found):
    pinned = {line for line in PINNED if line.startswith(f"{kind} ")}
    found = {f"{kind} {line}" for line in found}
    assert not pinned - found, "\n".join(["This breaks users of:", *sorted(pinned - found)])
    assert not found - pinned, "\n".join(
        ["To make these public, pin them:", *sorted(found - pinned)]
    )


def signature_of(name, function):
    """Each keyword has a line of its own, so that adding one changes no other line."""
    given = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    parameters = [each.replace(annotation=each.empty) for each in given]
    positional = ", ".join(str(each) for each in parameters if each.kind != each.KEYWORD_ONLY)
    yield f"{name}({positional}){' async' * inspect.iscoroutinefunction(function)}"
    yield from (f"{name}(..., {each})" for each in parameters if each.kind == each.KEYWORD_ONLY)


def members_of(name, kind, instance):
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    members = {*fields, *dir(instance or kind)} - set(dir(Exception))
    if kind.__name__ in OPAQUE:
        members &= OPAQUE[kind.__name__]
    elif inspect.isfunction(kind.__init__) and kind.__name__ not in RECORDS:
        yield from signature_of(name, kind)
    yield from (
        f"{name} extends {base.__name__}"
        for base in kind.__mro__[1:-2]
        if base.__module__ == "builtins"
    )
    for member in (each for each in members if each[0] != "_" or each in PROTOCOLS):
        if callable(value := getattr(kind, member, None)) and member[0] != "_":
            yield from signature_of(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"


def public_modules():
    for path in (
        path for root in ("client", "kernels", "proto") for path in ROOT.glob(f"{root}/**/*.py")
    ):
        parts = path.relative_to(ROOT).with_suffix("").parts[1:]
        name = ".".join(parts).removesuffix(".__init__")
        if "._" not in name and not name.startswith(INTERNAL):
            yield name


def python_interface():
    instances = {NVFP4Tensor: random_nvfp4(1, 16), Error: Error(grpc.StatusCode.OK, "")}
    for module in public_modules():
        yield f"import {module}"
        imported = importlib.import_module(module)
        for export in getattr(imported, "__all__", ()):
            name, value = f"{module}.{export}", getattr(imported, export)
            if isinstance(value, type) and not value.__module__.startswith(module):
                yield f"{name} is {value.__module__}'s"
            elif isinstance(value, type):
                yield from members_of(name, value, instances.get(value))
            elif inspect.isfunction(value):
                yield from signature_of(name, value)
            else:
                yield from (f"{name} has {choice!r}" for choice in get_args(value))


def test_python():
    pytest.importorskip("transformers")
    names = [*python_interface()]  # This imports every module, and so registers every op.
    ops = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fp4serve::")]
    check("activation", ACTIVATIONS)
    check("python", [*names, *(f"torch.ops.{op.replace('::', '.')}" for op in ops)])


def choices_of(annotation):
    """The values of a Literal, wherever it is in the annotation."""
    for each in get_args(annotation):
        yield from [each] if isinstance(each, str) else choices_of(each)


def test_commands():
    root = typer.main.get_command(cli.app)
    found = [f"fp4serve {option.opts[0]}" for option in root.params]
    for function in (each.callback for each in cli.app.registered_commands):
        found.append(command := f"fp4serve {function.__name__}")
        for option in root.commands[function.__name__].params:
            line, annotation = f"{command} {option.opts[0]}", function.__annotations__[option.name]
            found.append(f"{line} default={option.default} variable={option.envvar}")
            found += [f"{line} {choice}" for choice in choices_of(annotation)]
            if (declared := get_args(annotation)[1]).min is not None:
                found.append(f"{line} from {declared.min} to {declared.max}")
    found += [f"fp4serve {flag}" for flag in root.context_settings["help_option_names"]]
    found += [f"size {unit} {nbytes}" for unit, nbytes in UNITS.items()]
    check("command", [*found, f"fp4serve serve --hang-seconds on a GPU {GPU_HANG_SECONDS}"])


def keys_of(value, path):
    """Every path through JSON."""
    for item in value if isinstance(value, list) else ():
        yield from keys_of(item, f"{path}[]")
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{path}.{key}"
        yield from keys_of(item, f"{path}.{key}")


def test_json():
    """On a CPU, where bench has no peers."""
    with serving("cpu") as server:
        commands = {
            "inspect": ["inspect", str(DATA / "ct_dsv3_w4a4")],
            "bench": ["bench", "--device=cpu", "--shapes=G4"],
            "bench-ADDRESS": ["bench", server.address, "--shapes=G4", "--seconds=0.1"],
        }
        printed = {name: fp4serve(*each, "--json").stdout for name, each in commands.items()}
    check(
        "json", [key for name, text in printed.items() for key in keys_of(json.loads(text), name)]
    )


def test_variables(monkeypatch):
    """Those of no flag."""
    sources = [path for root in ("client", "kernels") for path in ROOT.glob(f"{root}/**/*.py")]
    text = "".join(path.read_text() for path in sources)
    asked = set(re.findall(r'environ\.get\("(FP4SERVE_\w+)"', text))
    with monkeypatch.context() as patch:
        patch.setattr(os.environ, "get", lambda name, default=None: asked.add(name) or default)
        Credentials.from_environment()
    check("variable", asked)


def test_metrics():
    layer = random_layer(4, 32, 16)
    with (
        serving("cpu", "--model", str(DATA / "ct_dsv3_w4a4")) as server,
        Client(server.address) as client,
    ):
        client.put_weights("layer", layer)
        client.moe("layer", *random_call(5, layer))
        found = [path for path in ("/livez", "/readyz") if probe(server, path) == 200]
        for path in ("/metrics", "/metrics/experts"):
            text = get(server.metrics_url.replace("/metrics", path))[1]
            for family in text_string_to_metric_families(text):
                found += [
                    f"{path} {sample.name} {family.type} {{{', '.join(sorted(sample.labels))}}}"
                    for sample in family.samples
                    if sample.name.startswith("fp4serve_")
                ]
                labels = [pair for sample in family.samples for pair in sample.labels.items()]
                found += [f"label {name}={value}" for name, value in labels if name in NAMED_LABELS]
    check("http", found)


def test_packaging_and_the_chart():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [f"extra {name}" for name in project["optional-dependencies"] if name != "dev"]
    entries = [
        f"entry {group} {name}" for group, it in project["entry-points"].items() for name in it
    ]
    check("package", [*extras, *entries, *(f"script {name}" for name in project["scripts"])])

    def settings(values, prefix=""):
        for name, value in values.items():
            is_group = isinstance(value, dict) and value
            yield from (
                settings(value, f"{prefix}{name}.") if is_group else [f"{prefix}{name}={value!r}"]
            )

    check("chart", settings(yaml.safe_load((CHART / "values.yaml").read_text())))
