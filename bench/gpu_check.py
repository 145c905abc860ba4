"""Run everything that needs a GPU, go on after a failure, and write one report.

python -m bench.gpu_check [--parts PART ...] [--report FILE] [flags for pytest]

Where Baton is not installed, it takes what it lacks from the folder that `make gpu-kit` packed. So it imports only the
standard library.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from bench import gpu_kit

TESTS = ["kernels", "recurrence", "models", "engine", "server", "parallel"]  # the files of tests/gpu
SHAPES = ["8b", "8b-fp8", "8b-int4", "30b-a3b", "qwen3.5-9b"]  # those of bench.gpu_shapes
PARTS = [*TESTS, *SHAPES, "cpu"]
GPU_BYTES_PER_JOB = 5e9
MAX_OUTPUT = 40_000  # characters of one command in the report, from its end


@dataclass(frozen=True)
class Result:
    title: str
    verdict: str
    seconds: float
    output: str


class Check:
    def __init__(self, environment: dict[str, str], seconds: float, report: Path) -> None:
        self.environment, self._deadline, self._report = environment, time.monotonic() + seconds, report
        self.results: list[Result] = []

    def run(self, title: str, *arguments: str, share: float = 1) -> Result:
        """Run Python with these arguments, for at most this share of the time that is left."""
        began, verdict = time.monotonic(), "OUT OF TIME"
        with TemporaryFile("w+", errors="replace") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                [sys.executable, *arguments], cwd=gpu_kit.ROOT, env=self.environment, start_new_session=True, **streams
            )
            try:
                verdict = "FAILED" if process.wait(share * (self._deadline - began)) else "passed"
            except subprocess.TimeoutExpired:
                with suppress(subprocess.TimeoutExpired):
                    process.send_signal(signal.SIGINT)  # pytest then says what it has found so far.
                    process.wait(5)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return Result(title, verdict, time.monotonic() - began, output.read()[-MAX_OUTPUT:].strip())

    def add(self, result: Result) -> None:
        """The report is written anew each time, so that a check that is cut short leaves what it has."""
        self.results.append(result)
        print(f"## {result.title}: {result.verdict} in {result.seconds:.0f} s\n{result.output[-1000:]}\n", flush=True)
        summary = "".join(f"- {each.title}: {each.verdict} in {each.seconds:.0f} s\n" for each in self.results)
        sections = "".join(f"\n## {each.title}\n\n```\n{each.output}\n```\n" for each in self.results)
        self._report.write_text(f"# make gpu-check\n\n{summary}{sections}")


def run_parts(check: Check, parts: list[str], pytest_flags: list[str]) -> None:
    probe = check.run("memory", "-c", "import torch; print(torch.cuda.mem_get_info()[0])")
    gpu_jobs = int(probe.output.split()[-1]) // GPU_BYTES_PER_JOB if probe.verdict == "passed" else 2
    if probe.verdict != "passed":  # The cpu back end, which is the default without a GPU, needs numba.
        check.environment.setdefault("BATON_BACKEND", "reference")
    jobs = max(1, int(min(gpu_jobs, os.cpu_count() or 1)))
    files = [f"tests/gpu/test_{part}.py" for part in parts if part in TESTS]
    shapes = [part for part in parts if part in SHAPES]
    # Most of the time goes to compiling, which needs only cores. Nothing runs beside a measurement.
    compiling = shapes if jobs >= 3 * len(shapes) else []
    with ThreadPoolExecutor(1 + len(shapes)) as pool:
        device = pool.submit(check.run, "device", "-m", "baton_cli", "check", "--device", share=0.5)
        for shape in compiling:
            pool.submit(check.run, shape, "-m", "bench.gpu_speed", shape, "--only-compile", share=0.5)
        if files:
            flags = ["-q", "--tb=short", f"--numprocesses={jobs - len(compiling)}", "--dist=worksteal", *pytest_flags]
            check.add(check.run("tests", "-m", "pytest", *flags, *files, share=0.6 if shapes else 1))
    check.add(device.result())
    for shape in shapes:
        check.add(check.run(shape, "-m", "bench.gpu_speed", shape))
    if "cpu" in parts and find_spec("numba"):
        check.add(check.run("cpu", "-m", "bench.cpu_scaling"))
    elif "cpu" in parts:
        check.add(Result("cpu", "skipped", 0, "The CPU kernels need numba, which is too large for the kit."))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=525, help="the limit for the whole check")
    options, pytest_flags = parser.parse_known_args()
    with TemporaryDirectory() as site:
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        if not find_spec("baton_engine"):
            environment["PYTHONPATH"] = os.pathsep.join(map(str, gpu_kit.unpack(Path(site))))
        check = Check(environment, options.seconds, options.report)
        run_parts(check, options.parts, pytest_flags)
    failed = [result.title for result in check.results if result.verdict not in ("passed", "skipped")]
    print(f"The report is in {options.report}.")
    if failed:
        sys.exit(f"These parts did not pass: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
