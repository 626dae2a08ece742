"""A pod's container as a real server, with its command line worked out as a kubelet would."""

import base64
import contextlib
import re
import tempfile
from pathlib import Path

from fp4serve_server.cli.local import LocalServer
from tests.support.checkpoints import DATA
from tests.support.server import probe


@contextlib.contextmanager
def running(pod, secrets=(), claims=None):
    """On the CPU and on loopback, once its probes pass.

    The claim `models` holds tests/data, and any other is a folder in `claims`.
    """
    (container,) = pod["spec"]["containers"]
    variables = {each["name"]: _value(each, pod) for each in container["env"]}
    expanded = (
        re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1], found[0]), argument)
        for argument in container["args"]
    )
    command, *flags = expanded
    assert (container.get("command"), command) == (None, "serve")
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    swaps = {
        "--device=cuda": "--device=cpu",
        f"--listen=0.0.0.0:{ports['grpc']}": "--listen=127.0.0.1:0",
        f"--metrics=0.0.0.0:{ports['metrics']}": "--metrics=127.0.0.1:0",
    }
    assert swaps.keys() <= set(flags)
    flags = [swaps.get(flag, flag) for flag in flags]

    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    with tempfile.TemporaryDirectory() as root:
        for mount in container["volumeMounts"]:
            assert "subPath" not in mount
            _fill(Path(root + mount["mountPath"]), mount | volumes[mount["name"]], secrets, claims)
        with LocalServer(
            "cpu", None, *(flag.replace("=/", f"={root}/") for flag in flags)
        ) as server:
            for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
                request = container[kind]["httpGet"]
                assert (request["port"], probe(server, request["path"])) == ("metrics", 200)
            yield server


def _value(variable, pod):
    path = variable["valueFrom"]["fieldRef"]["fieldPath"]
    return pod["metadata"]["labels"][re.fullmatch(r"metadata\.labels\['(.+)'\]", path)[1]]


def _fill(folder, volume, secrets, claims):
    folder.parent.mkdir(parents=True, exist_ok=True)
    if claim := volume.get("persistentVolumeClaim", {}).get("claimName"):
        source = DATA if claim == "models" else claims / claim
        source.mkdir(exist_ok=True)
        folder.symlink_to(source)
        return
    if "emptyDir" in volume and volume.get("readOnly"):
        folder.touch()  # Not even root can write under a file.
        return
    folder.mkdir()
    if source := volume.get("secret"):
        (secret,) = (each for each in secrets if each["metadata"]["name"] == source["secretName"])
        for item in source["items"]:
            (folder / item["path"]).write_bytes(base64.b64decode(secret["data"][item["key"]]))
