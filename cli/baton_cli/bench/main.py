"""Runs the workloads on each server in turn, and shows the figures side by side."""

import asyncio
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeAlias

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from baton_cli.bench.load import WARM_UP, Figures, Workload, chosen_workloads, measure, over_runs
from baton_cli.client import base_url, first_model, open_session
from baton_shared.errors import StartupError
from baton_shared.settings.client import BenchSettings
from baton_shared.settings.declare import read

Runs: TypeAlias = dict[str, dict[str, list[Figures]]]  # by workload, then by URL


def run() -> None:
    settings = read(BenchSettings)
    workloads = chosen_workloads(settings)
    if settings.json:
        # A path that cannot be written is refused before the wait, and an earlier run's figures outlive a failure.
        _write(settings.json, "", "a")
    runs = asyncio.run(_measure_all(settings, workloads))
    Console().print(_table(runs))
    if settings.json:
        results = [
            {"workload": name, "url": url, **asdict(workloads[name]), **asdict(over_runs(figures))}
            | {"runs": [asdict(each) for each in figures]}
            for name, by_url in runs.items()
            for url, figures in by_url.items()
        ]
        _write(settings.json, json.dumps(results, indent=2) + "\n", "w")


def _write(path: str, text: str, mode: str) -> None:
    try:
        with Path(path).open(mode) as file:
            file.write(text)
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from None


async def _measure_all(settings: BenchSettings, workloads: dict[str, Workload]) -> Runs:
    urls = list(dict.fromkeys(map(base_url, settings.urls)))
    runs: Runs = {name: {url: [] for url in urls} for name in workloads}
    total = settings.runs * len(urls) * sum(load.requests for load in workloads.values())
    async with open_session(settings.api_key) as http:
        bodies = {url: {"model": await first_model(http, url)} for url in urls}
        # It redraws only once a second, since it shares the processor with what it measures.
        with Progress(console=Console(stderr=True), transient=True, refresh_per_second=1) as progress:
            task = progress.add_task("warming up", total=total)
            for url in urls:
                await measure(http, url, bodies[url], WARM_UP, settings.max_token_id, lambda: None)
            for name, url in [(name, url) for _ in range(settings.runs) for name in workloads for url in urls]:
                progress.update(task, description=name)
                done = partial(progress.advance, task)
                figures, problem = await measure(http, url, bodies[url], workloads[name], settings.max_token_id, done)
                runs[name][url].append(figures)
                note = f"; {figures.failed} failed, the first with {problem}" if problem else ""
                progress.console.print(Text(f"{name} on {url}: {figures.tokens_per_s:.1f} tokens/s{note}"))
    return runs


def _table(runs: Runs) -> Table:
    table = Table("load", "server", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("tokens/s", "ratio", "first, ms\np50/p99", "gap, ms\np50/p99/max", "failed"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, by_url in runs.items():
        medians = {url: over_runs(figures) for url, figures in by_url.items()}
        base = list(medians.values())[-1].tokens_per_s
        for url, x in medians.items():
            table.add_row(
                name,
                Text(url.partition("://")[2], overflow="fold"),
                f"{x.tokens_per_s:.1f}",
                f"{x.tokens_per_s / base:.2f}",
                f"{x.first_token_p50_ms:.0f}/{x.first_token_p99_ms:.0f}",
                f"{x.gap_p50_ms:.1f}/{x.gap_p99_ms:.0f}/{x.gap_max_ms:.0f}",
                str(x.failed),
            )
    return table
