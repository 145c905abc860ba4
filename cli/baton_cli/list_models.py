"""`baton list`: shows the models in the local Hub cache, and whether each will load here."""

import logging
import os

from baton_cli.client import printable
from baton_cli.memory_plan import ModelNeeds, inspect_model
from baton_engine.sizes import spell_bytes
from baton_shared.model.cache import CachedModel, cached_models
from baton_shared.settings.catalog import entry_environment
from baton_shared.settings.client import ListSettings
from baton_shared.settings.declare import read


def run() -> None:
    """Each line is printed as its model is inspected. No network is needed."""
    if not (models := cached_models(read(ListSettings).download_dir)):
        print("The Hub cache holds no model. Fetch one, as in `baton pull HuggingFaceTB/SmolLM2-360M-Instruct`.")
        return
    logging.disable()
    environment, width = dict(os.environ), max(len(model.name) for model in models)
    print(f"{'NAME':<{width}}  {'SIZE':>9}  LOADS")
    for model in models:
        needs = _inspect(model, environment)
        verdict = f"no: {needs.problem}" if needs.problem else f"yes: {needs.family}, context {needs.context:,}"
        print(printable(f"{model.name:<{width}}  {spell_bytes(model.num_bytes):>9}  {verdict}"), flush=True)


def _inspect(model: CachedModel, environment: dict[str, str]) -> ModelNeeds:
    if not model.has_weights:
        return ModelNeeds(f"Its weights are not here. Try `baton pull {model.name}`.")
    return inspect_model(entry_environment({"model": model.name, "model_folder": str(model.location)}, environment))
