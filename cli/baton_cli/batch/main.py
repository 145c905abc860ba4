"""Finds what is left to do in a batch, keeps a server busy with it, and says how it went."""

import asyncio
import logging
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton_cli.batch.requests import Request, open_batch, read_requests
from baton_cli.batch.results import LineError, Result, Results
from baton_cli.batch.server import BatchClient, ServedModels, identify_models, own_server
from baton_cli.client import base_url, open_session
from baton_cli.commands import OWN_SERVER
from baton_shared.errors import StartupError
from baton_shared.settings.client import BatchSettings, ClientSettings
from baton_shared.settings.declare import read, settings_of
from baton_shared.settings.model import ModelSettings

log = logging.getLogger(__name__)


def run() -> None:
    settings, client = read(BatchSettings), read(ClientSettings)
    if not settings.input_file or not settings.output_file:
        raise StartupError("Name both files, as in `baton batch IN.jsonl -o OUT.jsonl --model MODEL`.")
    _check_choice_of_server(client)
    source = Path("/dev/stdin" if settings.input_file == "-" else settings.input_file)
    version = _file_version(source)
    with open_batch(source) as batch, _output_path(settings.output_file) as output:
        try:
            _run_batch(batch, output, settings, client)
        except OSError as error:
            raise StartupError(f"Cannot write {output}: {error.strerror}.") from None
    if _file_version(source) not in (version, None):
        raise StartupError(
            f"{source} changed during the run, and the results are for the lines that it had at the start."
            " If lines were added, the same command answers them."
        )


def _check_choice_of_server(client: ClientSettings) -> None:
    if bool(client.url) == bool(read(ModelSettings).model):
        raise StartupError(
            "Give one of --model (BATON_MODEL), to start a server for the batch, and --url (BATON_URL), to use yours."
        )
    if client.url:
        for group in dict.fromkeys(OWN_SERVER):
            for setting in settings_of(group):
                if os.environ.get(setting.variable):
                    log.warning("%s has no effect with --url", setting.flag)


def _file_version(path: Path) -> tuple[int, int] | None:
    """Changes whenever a plain file is written."""
    try:
        return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
    except OSError:
        return None


@contextmanager
def _output_path(name: str) -> Iterator[Path]:
    """For standard output, the results are collected in a temporary file and printed when the run ends."""
    if name not in ("-", "/dev/stdout"):
        yield Path(name)
        return
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        (path := Path(folder, "results.jsonl")).touch()
        try:
            yield path
        finally:
            with path.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)


def _run_batch(batch: IO[str], output: Path, settings: BatchSettings, client: ClientSettings) -> None:
    ids, bad_lines = _scan(batch, settings)
    with Results(output) as results:
        served = identify_models(client)
        _require_same_models(batch, results, served)
        _resume(results, ids, settings)
        for result in bad_lines:
            if result.id not in results.entries:
                results.add(result)
        if len(results.entries) < len(ids):
            remaining = (request for request in read_requests(batch) if request.id not in results.entries)
            asyncio.run(_answer_all(remaining, len(ids), results, served, settings, client))
        try:
            results.keep(ids)
        except StartupError as error:
            log.warning("Every result is there, but not in the input's order. %s", error)
        _summarise(results, "The output" if settings.output_file == "-" else str(output))


def _scan(batch: IO[str], settings: BatchSettings) -> tuple[list[str], list[Result]]:
    """Every line's id, and the results of the lines that cannot be sent."""
    ids, bad_lines, custom_ids = [], [], Counter[str]()
    for request in read_requests(batch):
        ids.append(request.id)
        if request.problem:
            bad_lines.append(Result(request.id, request.custom_id, None, LineError("bad_line", request.problem)))
        else:
            custom_ids[repr(request.custom_id)] += 1
    if not ids:
        raise StartupError(f"{settings.input_file} holds no requests.")
    if ambiguous := sum(count for custom_id, count in custom_ids.items() if count > 1 or custom_id == "None"):
        log.warning("%d requests have no custom_id of their own; match their results by order", ambiguous)
    return ids, bad_lines


def _require_same_models(batch: IO[str], results: Results, served: ServedModels) -> None:
    """Each line that has been answered must be one that would go to the same model now."""
    for request in read_requests(batch) if results.entries else ():
        entry, now = results.entries.get(request.id), served[request.model_name]
        if entry and entry.answered_by and not now.matches(entry.answered_by):
            raise StartupError(
                f"{results.path} holds answers by {entry.answered_by}, and this run's model is {now.model}."
                " Use that model again, or choose another --output-file."
            )


def _resume(results: Results, ids: list[str], settings: BatchSettings) -> None:
    """The error of a line that has since been mended or removed is dropped. An answer never is."""
    wanted, entries = set(ids), results.entries
    if unwanted := [id for id, entry in entries.items() if id not in wanted and not entry.problem]:
        raise StartupError(
            f"{results.path} holds answers to requests that are not in {settings.input_file} ({len(unwanted)} of them)."
            " Choose another --output-file, or remove that one."
        )
    results.keep(id for id, entry in entries.items() if id in wanted and not (entry.problem and settings.retry_failed))
    if results.entries:
        log.info("%d of %d lines are already done in %s", len(results.entries), len(ids), results.path)
    if failed := sum(1 for entry in results.entries.values() if entry.problem):
        log.info("%d of them failed in an earlier run; --retry-failed sends those again", failed)


async def _answer_all(
    requests: Iterator[Request],
    total: int,
    results: Results,
    served: ServedModels,
    settings: BatchSettings,
    client: ClientSettings,
) -> None:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
    bar = progress.add_task("Answering", total=total, completed=len(results.entries))

    async def work(sender: BatchClient) -> None:
        for request in requests:  # shared by all the workers, so only the lines in flight are in memory
            response, error = await sender.send(request)
            results.add(Result(request.id, request.custom_id, response, error, served[request.model_name].model))
            progress.advance(bar)

    if not client.url:
        log.info("Starting %s", served.first.model.name)
    try:
        async with asyncio.TaskGroup() as tasks:
            given = client.url and nullcontext((base_url(client.url), client.api_key))
            async with given or own_server(tasks, client.api_key) as (url, keys), open_session(keys) as http:
                sender = BatchClient(http, url, served, settings.retry_timeout)
                monitor = tasks.create_task(sender.monitor())
                with progress:
                    await asyncio.wait(
                        [tasks.create_task(work(sender)) for _ in range(min(settings.concurrency, total))]
                    )
                monitor.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


def _summarise(results: Results, name: str) -> None:
    problems = [entry.problem for entry in results.entries.values() if entry.problem]
    log.info("%s has %d answered and %d failed", name, len(results.entries) - len(problems), len(problems))
    if cut := sum(entry.is_cut for entry in results.entries.values()):
        log.info("%d of the answers were cut short by their max_tokens or by the context", cut)
    if problems:
        log.warning("The first failure: %s", problems[0])
