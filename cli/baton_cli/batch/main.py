"""Finds what is left to do in a batch, keeps a server busy with it, and says how it went."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton_cli.batch.model import identify_model, require_same_model
from baton_cli.batch.own_server import own_server
from baton_cli.batch.requests import Request, open_batch, read_requests
from baton_cli.batch.results import LineError, Model, Result, Results
from baton_cli.batch.send import send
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
    try:
        with open_batch(Path(settings.input_file)) as batch:
            ids, sendable = _survey(batch, settings.input_file)
            with Results(Path(settings.output_file)) as results:
                model = identify_model(client)
                require_same_model(results, model)
                _resume(results, ids, settings)
                for request in read_requests(batch) if len(sendable) < len(ids) else ():
                    if request.problem and request.id not in results.entries:
                        results.add(Result(request.id, request.custom_id, None, LineError("bad_line", request.problem)))
                if not sendable <= results.entries.keys():
                    left = (request for request in read_requests(batch) if request.id not in results.entries)
                    asyncio.run(_answer_all(left, len(ids), results, model, settings, client))
                results.keep(ids)
                _summarise(results)
    except OSError as error:
        raise StartupError(f"Cannot write {settings.output_file}: {error.strerror}.") from None


def _check_choice_of_server(client: ClientSettings) -> None:
    if bool(client.url) == bool(read(ModelSettings).model):
        raise StartupError(
            "Give one of --model (BATON_MODEL), to start a server for the batch, and --url (BATON_URL), to use yours."
        )
    for group in dict.fromkeys(OWN_SERVER) if client.url else ():
        for setting in settings_of(group):
            if os.environ.get(setting.variable):
                log.warning("%s has no effect with --url", setting.flag)


def _survey(batch: IO[str], name: str) -> tuple[list[str], set[str]]:
    """(every line's id, those of the lines that can be sent)."""
    ids, sendable, custom_ids = [], set(), Counter[str]()
    for request in read_requests(batch):
        ids.append(request.id)
        if not request.problem:
            sendable.add(request.id)
            custom_ids[repr(request.custom_id)] += 1
    if not ids:
        raise StartupError(f"{name} holds no requests.")
    if unclear := sum(count for custom_id, count in custom_ids.items() if count > 1 or custom_id == "None"):
        log.warning("%d requests have no custom_id of their own; match their results by order", unclear)
    return ids, sendable


def _resume(results: Results, ids: list[str], settings: BatchSettings) -> None:
    """The error of a line that has since been mended or removed is dropped. An answer never is."""
    wanted, entries = set(ids), results.entries
    if strays := sum(id not in wanted and not entry.problem for id, entry in entries.items()):
        raise StartupError(
            f"{results.path} holds answers to requests that are not in {settings.input_file} ({strays} of them)."
            " Choose another --output-file, or remove that one."
        )
    results.keep(id for id, entry in entries.items() if id in wanted and not (entry.problem and settings.retry_failed))
    if results.entries:
        log.info("%d of %d lines are already done in %s", len(results.entries), len(ids), results.path)


async def _answer_all(
    requests: Iterator[Request],
    total: int,
    results: Results,
    model: Model,
    settings: BatchSettings,
    client: ClientSettings,
) -> None:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
    bar = progress.add_task("Answering", total=total, completed=len(results.entries))

    async def work() -> None:
        for request in requests:  # shared by all the workers, so only the lines in flight are in memory
            response, error = await send(http, url, request, settings.retry_timeout)
            results.add(Result(request.id, request.custom_id, response, error, model))
            progress.advance(bar)

    if not client.url:
        log.info("Starting %s", model.name)
    try:
        async with asyncio.TaskGroup() as tasks:
            given = client.url and nullcontext((base_url(client.url), client.api_key))
            async with given or own_server(tasks, client.api_key) as (url, keys), open_session(keys) as http:
                with progress:
                    await asyncio.wait([tasks.create_task(work()) for _ in range(min(settings.concurrency, total))])
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


def _summarise(results: Results) -> None:
    problems = [entry.problem for entry in results.entries.values() if entry.problem]
    log.info("%s has %d answered and %d failed", results.path, len(results.entries) - len(problems), len(problems))
    if problems:
        log.warning("The first failure: %s", problems[0])
