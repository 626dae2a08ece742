"""Helm and kubectl, kept from the user's own settings and clusters."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

CHART = Path(__file__).parents[2] / "deploy/helm/fp4serve"
DEEPSEEK = ("--values", CHART / "values-deepseek-v3.yaml")
LEAST = {
    "image": {"repository": "registry.example/fp4serve"},
    "tokens": {"secret": "tokens"},
    "allowPlaintext": True,
}
MODEL = {"volume": {"persistentVolumeClaim": {"claimName": "models"}}}


class Refusal(Exception):
    """Holds what the program said."""


def run(*command, given="", kubeconfig=os.devnull):
    with tempfile.TemporaryDirectory() as home:
        variables = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": str(kubeconfig)}
        done = subprocess.run(
            command, input=given, capture_output=True, text=True, env=variables, timeout=120
        )
    if done.returncode:
        raise Refusal(done.stdout + done.stderr)
    return done.stdout


def helm(*arguments, values, kubeconfig=os.devnull):
    """On the chart, with these values in place of the least that it takes."""
    given = json.dumps(LEAST | values)
    return run("helm", *arguments, CHART, "--values", "-", given=given, kubeconfig=kubeconfig)


def render(*flags, release="moe", **values):
    """The objects, by kind."""
    documents = yaml.safe_load_all(helm("template", release, *flags, values=values))
    return {each["kind"]: each for each in documents if each}
