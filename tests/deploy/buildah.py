"""Builds the Dockerfile's images and runs them with buildah, which needs no container engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.deploy import dockerfile
from tests.deploy.compose import Project
from tests.deploy.tools import ROOT, find

DEBIAN_PACKAGES = "python3,python3-pip,python-is-python3,ca-certificates"


class Buildah:
    """Keeps its images in `folder`, apart from the user's own."""

    def __init__(self, folder):
        self._folder = folder
        self.command = [find("buildah"), "--root", folder / "storage", "--runroot", folder / "run"]

    def call(self, *arguments):
        return subprocess.run([*self.command, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def make_base_from_debian(self, mirror):
        """For a machine that reaches no registry. Debian's own Python stands in for the base image, under its name."""
        if dockerfile.BASE_IMAGE in self.call("images", "--format", "{{.Name}}:{{.Tag}}"):
            return
        container = self.call("from", "scratch")
        root = Path(self.call("mount", container))
        options = ["--variant=minbase", f"--include={DEBIAN_PACKAGES}"]
        subprocess.run([find("debootstrap"), *options, dockerfile.BASE_IMAGE.split("-")[-1], root, mirror], check=True)
        next(root.glob("usr/lib/python3*/EXTERNALLY-MANAGED")).unlink()
        shutil.rmtree(root / "var/cache/apt/archives")
        self.call("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self.call("commit", "--rm", container, f"docker.io/library/{dockerfile.BASE_IMAGE}")

    def build(self, target, ca_bundle, wheels=None):
        """TORCH_INDEX is passed on if it is set. pip also looks in the folder `wheels`."""
        # buildah 1.28 drops a stage that is named only through a build argument, and mounts a cached stage as empty.
        # So the device is written in, and the stage `wheel` is built first and mounted as an image.
        text = dockerfile.text("cpu")
        if target != "wheel":
            text = text.replace("from=wheel", "from=" + self.call("images", "--quiet", "baton-wheel"))
        (file := self._folder / "Dockerfile").write_text(text)
        options = ["--isolation=chroot", "--format=docker", "--layers", f"--secret=id=ca,src={ca_bundle}"]
        if "TORCH_INDEX" in os.environ:
            options.append(f"--build-arg=TORCH_INDEX={os.environ['TORCH_INDEX']}")
        if wheels:
            (settings := self._folder / "pip.conf").write_text("[global]\nfind-links = /mnt\n")
            options += [f"--volume={Path(wheels).resolve()}:/mnt:ro", f"--volume={settings}:/etc/pip.conf:ro"]
        names = ["--file", file, "--target", target, "--tag", f"baton-{target}"]
        subprocess.run([*self.command, "build", *options, *names, ROOT], check=True)

    def config(self, target):
        return json.loads(self.call("inspect", "--type=image", f"baton-{target}"))["Docker"]["config"]

    def create(self, target):
        """A new container's name, and its root folder on the host."""
        name = self.call("from", "--pull-never", f"baton-{target}")
        return name, Path(self.call("mount", name))

    def run_command(self, container, command, variables, *options):
        """buildah has no init to pass a signal on, so a PID namespace ends the container along with this command."""
        own_pids = [find("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc"]
        settings = [f"--env={name}={value}" for name, value in variables.items()]
        return [*own_pids, *self.command, "run", "--isolation=chroot", *settings, *options, container, "--", *command]


class ImageProject(Project):
    """Each service runs in its image, with the compose file's command, variables, volumes and capabilities."""

    def __init__(self, network, folder, dot_env, buildah):
        super().__init__(network, folder, dot_env)
        self._buildah = buildah

    def command(self, service, declared, variables, address):
        target = declared["build"]["target"]
        container, root = self._buildah.create(target)
        options = [f"--cap-drop={name}" for name in declared["cap_drop"]]
        options += [f"--mount=type=tmpfs,dst={path},tmpfs-mode=1777" for path in declared["tmpfs"]]
        for volume in declared["volumes"]:
            source, rest = volume.split(":", 1)
            covered = root / rest.split(":")[0].lstrip("/")
            on_host = ROOT / source if source.startswith((".", "/")) else self._named_volume(source, covered)
            options.append(f"--volume={on_host}:{rest}")
        command = [*self._buildah.config(target)["Entrypoint"], *declared["command"]]
        return self._buildah.run_command(container, command, variables, *options), {}

    def _named_volume(self, name, covered):
        """As in Docker, a new volume takes the owner and the mode of the folder that it covers."""
        if not (volume := self._folder / name).exists():
            subprocess.run(["cp", "--archive", covered, volume], check=True)
        return volume
