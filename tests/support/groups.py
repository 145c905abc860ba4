"""Runs jobs through a real group of ranks. Starting one takes long, so one group loads many checkpoints in turn.

Run as a program, this is one rank.
"""

import gc
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import torch
from msgspec import msgpack
from safetensors.torch import save_file

from baton_engine.loading.adapters import AdapterReader
from baton_engine.loading.architecture import match_tensors, read_architecture
from baton_engine.loading.estimate import read_tensor_headers
from baton_engine.loading.expert_adapters import by_module_name
from baton_engine.loading.weights import return_freed_memory
from baton_engine.parallel.follower import Follower
from baton_engine.parallel.leader import Leader
from baton_engine.parallel.rank_info import find_rank_info
from baton_engine.startup import connect_ranks
from baton_shared.errors import RequestError
from baton_shared.messages.engine import Adapter, Generate
from baton_shared.messages.pooling import EncodedInput
from baton_shared.model.folder import open_model
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.links import LinkSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from tests.support.checkpoints import write_json
from tests.support.engines import Answer, Engine

ROOT = Path(__file__).parents[2]


@dataclass
class Job:
    model: str
    requests: list[Generate]
    frames: list[list[bytes]] = field(default_factory=list)
    inputs: list[EncodedInput] = field(default_factory=list)  # to embed or classify
    settings: dict = field(default_factory=dict)
    devices: dict = field(default_factory=dict)
    limits: dict = field(default_factory=dict)
    ordered: bool = True  # False adds up as GPUs do without --deterministic
    expert_parallel: bool = False
    # What goes wrong on the last rank alone.
    calls_out_of_memory: list[int] = field(default_factory=list)  # these calls of the activation kernel
    lacks_adapter: str = ""


@dataclass
class Outcome:
    answers: list[Answer]
    fallbacks: list[str]
    peak_bytes: list[int]  # what starting the engine added to each rank's resident memory, at most
    pool_blocks: list[int]
    pooled: list[list[float]]
    accepted_drafts: int


def run_in_group(jobs, shards, stages, device="cpu"):
    """The `Outcome` of each of a dict of jobs."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "jobs")
        file.write_bytes(msgpack.encode(jobs))
        command = [sys.executable, "-m", __name__, file, str(shards), str(stages), device]
        subprocess.run(command, cwd=ROOT, check=True, timeout=500)
        return msgpack.decode(file.with_name("outcomes").read_bytes(), type=dict[str, Outcome])


def run_job(job, group=None):
    """With no group, on one rank in this process."""
    member, stages = group and group.member, group.shard.pp_size if group else 1
    before = _reset_peak() if member else 0
    with ExitStack() as faults:
        calls = (
            _break_last_rank(job, faults) if member and member.rank_info.rank == member.rank_info.world_size - 1 else []
        )
        engine = Engine(job.model, DeviceSettings(**{"device": "cpu"} | job.devices), group=group, **job.settings)
        own = _status("VmHWM") - before, engine.info.num_blocks
        peaks, pools = zip(*(member.all_gather_object(own, tuple[int, int]) if member else [own]), strict=True)
        calls.clear()
        if isinstance(member, Follower):
            member.follow(engine.core.executor)
            assert (
                len(calls) > max(job.calls_out_of_memory, default=-1)
                or member.rank_info.rank < member.rank_info.world_size - 1
            )
            return None
        async_scheduling = job.limits.get("async_scheduling", False) and stages == 1
        engine.restart(
            2 if async_scheduling else stages, **job.limits | {"stages": stages, "async_scheduling": async_scheduling}
        )
        answers = engine.run(*job.requests, frames=job.frames)
        pooled = engine.embed(job.inputs).tolist() if job.inputs else []
    if member:
        member.broadcast(None)
    return Outcome(answers, engine.info.fallbacks, list(peaks), list(pools), pooled, engine.load.accepted_tokens)


def _break_last_rank(job, faults):
    """Returns a list that gets an entry for each call of the activation kernel."""
    if job.settings.get("backend") == "triton":  # A GPU host may lack numba.
        return []
    from baton_engine.kernels.cpu import CpuKernels

    calls, activate, read = [], CpuKernels.activate, AdapterReader.read

    def faulty_activate(kernels, *arguments):
        calls.append(None)
        if len(calls) in job.calls_out_of_memory:
            torch.empty(1 << 60, dtype=torch.uint8)
        activate(kernels, *arguments)

    def faulty_read(reader, path):
        if path == job.lacks_adapter:
            raise RequestError("The adapter is not on this host.")
        return read(reader, path)

    faults.enter_context(patch.object(CpuKernels, "activate", faulty_activate))
    faults.enter_context(patch.object(AdapterReader, "read", faulty_read))
    return calls


def _status(key):
    status = Path("/proc/self/status")
    return 1024 * int(re.search(key + r":\s+(\d+)", status.read_text())[1]) if status.exists() else 0


def _reset_peak():
    gc.collect()
    return_freed_memory(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def random_adapter(model, path, rank=4):
    """A PEFT adapter that changes every projection of the decoder, the experts' too."""
    folder = open_model(ModelSettings(str(model)))
    architecture = read_architecture(folder)
    contents = match_tensors(folder, architecture, read_tensor_headers(folder, architecture))
    changed = contents.layout.checkpoint_tensors(
        x for x in contents.spec.weight_specs() if x.is_projection or x.experts
    )
    stacks = [stored.weight_name for stored in changed if stored.stacked]
    generator, tensors = torch.Generator().manual_seed(0), {}
    for module, stored in by_module_name(changed, stacks).items():
        rows = rank * (stored.stacked or 1)
        for side, shape in (("A", (rows, stored.shape[1])), ("B", (stored.shape[0], rows))):
            tensors[f"{module}.lora_{side}.weight"] = torch.randn(shape, generator=generator) * 0.1
    path.mkdir(parents=True)
    save_file(tensors, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_parameters": stacks}
    write_json(path / "adapter_config.json", config)
    return Adapter(str(path), path.name)


def distance(answer, expected):
    """The largest difference in a logprob of two answers with the same tokens."""
    assert (answer.error, answer.token_ids) == (None, expected.token_ids)
    rows = zip(*([*(x.prompt_logprobs or []), *x.logprobs] for x in (answer, expected)), strict=True)
    pairs = (zip([x.logprob, *x.top_logprobs], [y.logprob, *y.top_logprobs], strict=True) for x, y in rows)
    return max(abs(a - b) for row in pairs for a, b in row)


def _be_a_rank(file, shards, stages, device):
    rank_info, links = find_rank_info(ParallelSettings(int(shards), int(stages))), LinkSettings()
    member = Follower(rank_info, {}, links) if rank_info.rank else Leader(rank_info, {}, links, lambda: None)
    with member.lifetime():
        member.join()
        local = {"device": device, "local_rank": rank_info.rank}
        jobs, outcomes = msgpack.decode(Path(file).read_bytes(), type=dict[str, Job]), {}
        group = connect_ranks(member, EngineSettings(), DeviceSettings(**local))
        gc.freeze()
        for name, job in jobs.items():
            group.ordered, group.shard = job.ordered, replace(group.shard, expert_parallel=job.expert_parallel)
            job.devices |= local
            job.settings |= {"threads": 1}
            outcomes[name] = run_job(job, group)
        if isinstance(member, Follower):
            member.receive(None)  # Nothing more comes, and the leader ends the group.
        Path(file).with_name("outcomes").write_bytes(msgpack.encode(outcomes))


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
