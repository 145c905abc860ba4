"""`baton download`: fetches all that serving a model will read, so that it then starts with no network."""

import logging

from baton_engine.sizes import spell_bytes
from baton_shared.errors import StartupError
from baton_shared.model.folder import fetch_weights, open_draft_model, open_model
from baton_shared.model.hub import snapshot_commit
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings

log = logging.getLogger(__name__)


def run() -> None:
    folder = open_model(read(ModelSettings))
    # Reading the config first refuses what is not a model before gigabytes are spent on it.
    kind = folder.config.get("model_type", "unnamed")
    weights = fetch_weights(folder)
    if draft := open_draft_model(folder.settings):
        weights += fetch_weights(draft)
    if missing := [file for file in weights if not file.is_file()]:
        raise StartupError(f"{missing[0]} is missing, or is a link to a file that is.")
    size = spell_bytes(sum(file.stat().st_size for file in weights))
    log.info("%s is on disk: a %s model with %s of weights", folder.name, kind, size)
    if folder.commit:
        log.info("To hold every replica to these files, set BATON_REVISION=%s", folder.commit)
    if folder.other_tokenizer and (commit := snapshot_commit(folder.other_tokenizer)):
        log.info("To hold every replica to this tokenizer, set BATON_TOKENIZER_REVISION=%s", commit)
    print(folder.location.absolute())
