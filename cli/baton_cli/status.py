"""`baton status`: shows each replica of a running server, with its state and load."""

import asyncio
import json
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton_cli.client import base_url, get_json, open_session, printable
from baton_shared.errors import StartupError
from baton_shared.settings.client import DEFAULT_URL, ClientSettings, StatusSettings
from baton_shared.settings.declare import read

COLOURS = {"ready": "green", "down": "red", "failed": "red", "unloaded": "dim"}


def run() -> None:
    client = read(ClientSettings)
    url = base_url(client.url or DEFAULT_URL)
    status = asyncio.run(_fetch(url, client))
    try:
        state = next(replica["state"] for replica in status["replicas"] if replica["service"] == "api")
    except (LookupError, TypeError, StopIteration):
        raise StartupError(f"{url}/status lists no replicas. Is that a Baton server?") from None
    if read(StatusSettings).json:
        print(json.dumps(status, indent=2))
    else:
        _show(status, url, state)
    sys.exit(0 if state == "ready" else 1)


async def _fetch(url: str, client: ClientSettings) -> Any:
    async with open_session(client.api_key) as http:
        return await get_json(http, f"{url}/status")


def _show(status: dict[str, Any], url: str, state: str) -> None:
    table = Table("replica", "state", "host", "pid", "restarts", "load", box=None, pad_edge=False)
    remarks, models = [], status.get("models", [])
    has_several = len(models) > 1
    for replica in status["replicas"]:
        name = f"{replica['service']} {replica.get('name', '')}".strip()
        if has_several and "model" in replica:
            name += f" of {replica['model']}"
        facts = [_text(replica.get(key)) for key in ("host", "pid", "restarts")]
        table.add_row(_text(name), _state(replica["state"]), *facts, _text(_load(replica)))
        remarks += [f"{name}: {each}" for each in (replica.get("problem"), *replica.get("fallbacks", ())) if each]
    console = Console()
    title = _text("Baton" if has_several else status["model"], "bold")
    console.print(Text.assemble(title, f" at {url} is ", _state(state)), soft_wrap=True)
    for model in models:
        if has_several or model["state"] in ("unloaded", "failed"):
            problem = _text(f": {model['problem']}" if model["problem"] else "")
            console.print(Text.assemble("  ", _text(model["name"]), " ", _state(model["state"]), problem))
    console.print("", table, *map(_text, remarks), sep="\n")


def _load(replica: dict[str, Any]) -> str:
    if replica["state"] == "down":
        return ""
    if replica["service"] == "api":
        return "{pending} requests, {resumes} resumes".format_map(replica)
    if replica.get("backend"):
        return "{running} running, {waiting} waiting, KV {kv_cache_usage:.0%}, {backend}".format_map(replica)
    return f"{replica['pending']} pending"


def _state(state: str) -> Text:
    return _text(state, COLOURS.get(state, "yellow"))


def _text(value: Any, style: str = "") -> Text:
    return Text("" if value is None else printable(str(value)), style, overflow="fold")
