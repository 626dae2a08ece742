"""Building the Dockerfile, and running the result, with no container engine. Needs root."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.manual import ROOT

_BASE, _IMAGE = "localhost/base", "localhost/fp4serve"
_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# As `docker run --read-only` would, but for the network. The command becomes process 1.
_ENTER = """
root=$1 user=$2 checkpoints=$3 volume=$4 target=$5 && shift 5
mount --bind "$root" "$root" && mount -o remount,bind,ro "$root"
mount -t proc proc "$root/proc" && mount --rbind /dev "$root/dev" && mount --rbind /sys "$root/sys"
mount -o bind,ro "$checkpoints" "$root/mnt"
mount --bind "$volume" "$root$target"
exec chroot --userspec "$user" "$root" env -i "$@"
"""


class Image:
    """It takes gigabytes, which go when its `with` block ends."""

    def __init__(self, folder):
        self._folder = folder
        self._command = ["buildah", "--root", folder / "store", "--runroot", folder / "run"]
        self._make_base(folder / "base")
        # Whatever this machine's pip reads, the build's may too.
        paths = [p for value in _pip_settings().values() for p in value.split() if p[0] == "/"]
        mounts = [f"--volume={path}:{path}:ro" for path in paths if Path(path).exists()]
        naming = [f"--build-arg=BASE_IMAGE={_BASE}", f"--tag={_IMAGE}"]
        print(self._buildah("build", "--pull-never", "--format=docker", *naming, *mounts, ROOT))
        self.config = json.loads(self._buildah("inspect", _IMAGE))["Docker"]["config"]
        self.root = Path(self._buildah("mount", self._buildah("from", "--pull-never", _IMAGE)))
        # Docker starts a volume as a copy of the image's folder, with the same owner.
        (self._target,), self.volume = self.config["Volumes"], folder / "volume"
        subprocess.run(["cp", "--archive", f"{self.root}{self._target}", self.volume], check=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        shutil.rmtree(self._folder)

    def command(self, *arguments, **variables):
        """With tests/data at /mnt."""
        unshare = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", _ENTER, "sh"]
        environment = [*self.config["Env"], *map("=".join, variables.items())]
        place = [self.root, self.config["User"], ROOT / "tests" / "data", self.volume, self._target]
        return [*unshare, *place, *environment, *arguments]

    def run(self, *arguments, **variables):
        return subprocess.run(self.command(*arguments, **variables), capture_output=True, text=True)

    def _make_base(self, folder):
        packages = "--include=ca-certificates,python3-venv"
        subprocess.run(
            ["debootstrap", "--variant=minbase", packages, "bookworm", folder], check=True
        )
        container = self._buildah("from", "scratch")
        self._buildah("add", container, folder, "/")
        settings = [_PATH, *map("=".join, _pip_settings().items())]
        self._buildah("config", *(f"--env={each}" for each in settings), container)
        self._buildah("commit", "--rm", container, _BASE)

    def _buildah(self, *arguments):
        command = [*self._command, "--storage-driver=vfs", *arguments]
        environment = os.environ | {"BUILDAH_ISOLATION": "chroot"}
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
        assert done.returncode == 0, done.stdout
        return done.stdout.strip()


def _pip_settings():
    return {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
