"""Pack the wheels that `make gpu-check` needs on a host that has torch, Triton and pytest, but no network.

python -m bench.gpu_kit [--python 3.12] [--machine x86_64]

The host imports this file too, before it has those wheels, so only the standard library is imported at the top.
"""

import argparse
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parent.parent
KIT = ROOT / ".gpu-kit"
SOURCES = ["shared", "cli", *(f"services/{service}" for service in ("api", "preprocess", "engine", "detok"))]
MAX_BYTES = 55 << 20
TEST_PACKAGES = ["hypothesis", "openai", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
ON_THE_HOST = {"torch", "triton", "numpy", "pytest", "safetensors", "regex", "pyyaml", "rich", "typer", "packaging"}
# Text on a GPU needs none of these. Where the host has numba, the check measures the CPU kernels too.
LEFT_OUT = {"av", "pillow-heif", "mistral-common", "sentencepiece", "numba", "hf-xet"}


def needed_packages(python: str, machine: str) -> list[str]:
    """Baton's requirements and theirs in turn, at the versions that are installed here."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    host = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    host |= {"sys_platform": "linux", "platform_system": "Linux", "extra": ""}
    waiting, found = [*(metadata.requires("baton-llm") or []), *TEST_PACKAGES], set()
    while waiting:
        requirement = Requirement(waiting.pop())
        name = canonicalize_name(requirement.name)
        if name not in found | ON_THE_HOST | LEFT_OUT and (not requirement.marker or requirement.marker.evaluate(host)):
            found.add(name)
            waiting += metadata.requires(name) or []
    return [f"{name}=={metadata.version(name)}" for name in sorted(found)]


def pack(python: str, machine: str) -> int:
    """Returns the kit's size in bytes."""
    shutil.rmtree(KIT, ignore_errors=True)
    # pip takes only the exact tags that it is given, so every glibc up to Ubuntu 20.04's is named.
    tags = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 32))]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={KIT}"]
    download += [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    subprocess.run([*download, *needed_packages(python, machine)], check=True)
    (KIT / "python").write_text(python)
    version = metadata.version("baton-llm")
    with ZipFile(KIT / f"baton_llm-{version}-py3-none-any.whl", "w") as wheel:  # The code is the checkout's.
        text = f"Metadata-Version: 2.1\nName: baton-llm\nVersion: {version}\n"
        wheel.writestr(f"baton_llm-{version}.dist-info/METADATA", text)
    return sum(path.stat().st_size for path in KIT.iterdir())


def unpack(site: Path) -> list[Path]:
    """Returns the folders from which Baton and the kit are imported. The host's own packages are not touched."""
    python, running = (KIT / "python").read_text(), "{}.{}".format(*sys.version_info)
    if python != running:
        sys.exit(f"The kit is for Python {python}, and this is {running}. Run: make gpu-kit ARGS='--python {running}'")
    for path in KIT.glob("*.whl"):
        with ZipFile(path) as wheel:
            wheel.extractall(site)
    return [*(ROOT / source for source in SOURCES), site]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default="3.12", help="the version of the host's Python")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints on the host")
    options = parser.parse_args()
    size = pack(options.python, options.machine)
    print(f"{KIT.name} holds {size / 2**20:.1f} MiB. Copy the checkout with it to the host, and run `make gpu-check`.")
    if size > MAX_BYTES:
        sys.exit(f"That is more than the {MAX_BYTES >> 20} MiB that a kit may have.")


if __name__ == "__main__":
    main()
