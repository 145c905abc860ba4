"""The operations that join the ranks' shards, on torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from baton_engine.device import check_device_for_ranks
from baton_engine.models.sharding import Communicator, Shard, Value
from baton_engine.parallel.addresses import interface_toward
from baton_engine.parallel.follower import Follower
from baton_engine.parallel.leader import Leader
from baton_engine.parallel.member import Member
from baton_shared.errors import StartupError

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
NO_TIMEOUT = timedelta(days=7)  # The links and the watchdog decide when a rank is lost.
TRIAL_SECONDS = 120  # NCCL takes up to a minute to set up a large group
TRIAL_ELEMENTS = 1 << 20  # enough for the transport that steps use
SCRATCH_BYTES = 64 << 20  # a gather that is larger goes through it in runs of rows

all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its name before torch 2.13


class TorchCommunicator(Communicator):
    """In a ring all-reduce a sum's bits depend on its row's place in the step. `ordered` adds in rank order instead."""

    def __init__(self, member: Leader | Follower, device: torch.device, ordered: bool) -> None:
        rank_info = member.rank_info
        place = rank_info.tp_rank, rank_info.tp_size, rank_info.pp_rank, rank_info.pp_size
        super().__init__(Shard(*place, expert_parallel=rank_info.expert_parallel))
        _check_devices(member, device)
        _connect(member, BACKENDS[device.type])
        self.member, self._rank, self.ordered = member, rank_info.rank, ordered
        self._tp_group = None  # the default group, if the ranks are all one stage
        if rank_info.pp_size > 1 and rank_info.tp_size > 1:
            self._tp_group, _ = dist.new_subgroups(rank_info.tp_size, timeout=NO_TIMEOUT)
        _deprioritize_gloo_threads()
        _try_a_sum(device)
        self._scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=device)
        # NCCL takes its buffers at the first use, which must come before the KV pool takes what is left.
        self.broadcast(self._scratch[:1024])

    def all_gather_object(self, value: Value, kind: Any) -> list[Value]:
        return self.member.all_gather_object(value, kind)

    def all_reduce(self, x: Tensor) -> None:
        if self.shard.tp_size == 1:  # The default group would be the pipeline's other stages.
            return
        if not self.ordered:
            dist.all_reduce(x, group=self._tp_group)
            return
        for rows, (first, second, *rest) in self._gather(x, slice(None), x.shape[1]):
            torch.add(first, second, out=rows)
            for part in rest:
                rows.add_(part)

    def all_gather_columns(self, x: Tensor, slices: Sequence[slice]) -> None:
        if self.shard.tp_size == 1:
            return
        widths = [span.stop - span.start for span in slices]
        for rows, parts in self._gather(x, slices[self.shard.tp_rank], max(widths)):
            for span, width, part in zip(slices, widths, parts, strict=True):
                rows[:, span] = part[:, :width]

    def _gather(self, x: Tensor, own: slice, width: int) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
        """For each run of x's rows, every rank's own columns of it, padded to `width`."""
        tp_size, scratch = self.shard.tp_size, self._scratch.view(x.dtype)
        for rows in x.split(len(scratch) // ((tp_size + 1) * width)):
            parts = scratch[: (tp_size + 1) * len(rows) * width].view(tp_size + 1, len(rows), width)
            sent, received, columns = parts[0], parts[1:], rows[:, own]
            sent[:, : columns.shape[1]] = columns
            all_gather(received.flatten(0, 1), sent, group=self._tp_group)
            yield rows, received.unbind()

    def receive(self, x: Tensor) -> None:
        dist.recv(x, self._rank + self.shard.tp_size)

    def send(self, x: Tensor) -> None:
        dist.send(x, self._rank - self.shard.tp_size)

    def broadcast(self, x: Tensor) -> None:
        """Give every rank of every stage the leader's x."""
        dist.broadcast(x, 0)


def _check_devices(member: Member, device: torch.device) -> None:
    check_device_for_ranks(device, member.rank_info.local_world_size)
    kinds = member.all_gather_object(device.type, str)
    if odd := [rank for rank, kind in enumerate(kinds) if kind != kinds[0]]:
        raise StartupError(f"Rank 0 runs on {kinds[0]} and rank {odd[0]} on {kinds[odd[0]]}. Give all one --device.")


def _try_a_sum(device: torch.device) -> None:
    """Where peer-to-peer transfers over PCIe are broken, NCCL's first collective hangs or gives wrong numbers."""
    ranks, sums = dist.get_world_size(), SimpleQueue[bool | Exception]()

    def all_reduce() -> None:
        try:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                x = torch.full((TRIAL_ELEMENTS,), dist.get_rank() + 1, dtype=torch.float32, device=device)
                dist.all_reduce(x)
                sums.put(bool((x == ranks * (ranks + 1) // 2).all()))
        except RuntimeError as error:
            sums.put(error)

    Thread(target=all_reduce, daemon=True).start()
    try:
        outcome = sums.get(timeout=TRIAL_SECONDS)
    except Empty:
        fault = f"did not end within {TRIAL_SECONDS} s"
    else:
        if outcome is True:
            return
        fault = f"failed ({' '.join(str(outcome).split())[:300]})" if outcome else "gave a wrong sum"
    advice = "Check the network between the hosts."
    if device.type == "cuda":
        advice = "If the GPUs share a host with no NVLink, set NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO says more."
    raise StartupError(f"The ranks' first all-reduce {fault}. {advice}")


def _deprioritize_gloo_threads() -> None:
    """gloo's socket thread spins on a lock. With no idle core it must not preempt the thread that holds that lock."""
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):
                if (thread / "comm").read_text().startswith("gloo_tcp"):
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _connect(member: Member, backend: str) -> None:
    rank_info, interface = member.rank_info, interface_toward(member.master)
    for variable, value in (("GLOO_SOCKET_IFNAME", interface), ("NCCL_SOCKET_IFNAME", f"={interface}")):
        # Between hosts a user may know a faster network. On one host nothing listens beyond loopback.
        if not (rank_info.spans_hosts and os.environ.get(variable)):
            os.environ[variable] = value
    descriptor = member.store_socket.detach() if isinstance(member, Leader) else None
    store = dist.TCPStore(  # type: ignore[attr-defined]
        member.master,
        member.store_port,
        is_master=rank_info.rank == 0,
        timeout=NO_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )
    dist.init_process_group(
        backend, store=store, rank=rank_info.rank, world_size=rank_info.world_size, timeout=NO_TIMEOUT
    )
