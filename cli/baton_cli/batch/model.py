"""Finds out which model a batch is about to ask, so that one output never holds the answers of two."""

import asyncio

from baton_cli.batch.results import Model, Results
from baton_cli.client import base_url, first_model_card, open_session
from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.client import ClientSettings
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings


def identify_model(client: ClientSettings) -> Model:
    """It starts no server and downloads no weights, so a wrong address, key or model is said at once."""
    if client.url:
        return asyncio.run(_ask_server(base_url(client.url), client.api_key))
    folder = open_model(read(ModelSettings))
    return Model(folder.name, folder.fingerprint)


def require_same_model(results: Results, model: Model) -> None:
    earlier = results.answered_by
    if earlier and earlier.fingerprint != model.fingerprint:
        raise StartupError(
            f"{results.path} holds answers by {earlier.name} ({earlier.fingerprint}), and this run's model is"
            f" {model.name} ({model.fingerprint}). Use that model again, or choose another --output-file."
        )


async def _ask_server(url: str, keys: tuple[str, ...]) -> Model:
    async with open_session(keys) as http:
        card = await first_model_card(http, url)
    name = str(card.get("root") or card["id"])
    return Model(name, str(card.get("fingerprint") or name))  # Other servers give only a name.
