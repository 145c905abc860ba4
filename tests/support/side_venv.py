"""Virtual environments for clients that are too heavy for the `dev` extra, or whose pins clash with Baton's.

Each sees this environment's packages too, so torch is not installed twice, and it changes none of them.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from tests.support.stack import clean_environment

ROOT = Path(__file__).parents[2]
REQUIREMENTS = {
    "text-generation": ["text-generation==0.7.0"],
    "langchain": ["langchain>=1.7,<2", "langchain-ollama>=1.2,<2", "langchain-openai>=1.8,<2"],
    "faster-whisper": ["--no-deps", "faster-whisper==1.2.1", "ctranslate2==4.9.5"],
    "lm-eval": ["lm-eval[api]>=0.4.13,<0.5"],
    # Their own requirements would bring CUDA's libraries and an older transformers.
    "quantizers": [
        "--no-deps",
        *("autoawq==0.2.9", "auto-gptq==0.7.1", "auto-round==0.16.1", "compressed-tensors==0.21.0"),
        *("nvidia-modelopt==0.49.0", "datasets", "pyarrow", "pandas", "python-dateutil", "six", "dill"),
        *("multiprocess", "xxhash", "py-cpuinfo", "threadpoolctl", "loguru", "omegaconf", "pulp", "scipy"),
    ],
    "trl": ["trl==1.20.0"],
    "docs": tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["docs"],
    "schemathesis": ["schemathesis>=4.32,<5"],
}
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "LANGSMITH_TRACING": "false"}


def side_python(name):
    """Installs the packages on first use."""
    folder = ROOT / f".venv-{name}"
    python, stamp = folder / "bin/python", folder / "installed"
    wanted = repr((REQUIREMENTS[name], sys.prefix, sys.version))
    if not stamp.exists() or stamp.read_text() != wanted:
        venv.create(folder, clear=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "outer.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *REQUIREMENTS[name]], check=True)
        stamp.write_text(wanted)
    return python


def run_beside(name, *arguments, cwd=None, **variables):
    """The output of that environment's Python, which must succeed."""
    no_proxy = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))
    environment = clean_environment(**NO_TELEMETRY, no_proxy=no_proxy, **variables)
    command = [side_python(name), *map(str, arguments)]
    ended = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout[-10_000:] + ended.stderr[-10_000:]
    return ended.stdout
