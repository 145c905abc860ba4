"""Downloads a model before its services start, so that they read one folder and never ask the Hub.

The download runs in a process of its own, which the supervisor can kill at any time.
"""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from baton_cli.preflight import refuse_before_download
from baton_cli.replica import spawn
from baton_shared import lifeline, lossy_output
from baton_shared.errors import STARTUP_EXIT_CODE, StartupError
from baton_shared.logs import set_up_logs
from baton_shared.model.folder import fetch_weights, open_draft_model, open_model
from baton_shared.model.gguf.names import split_tag
from baton_shared.model.hub import is_hub_name
from baton_shared.settings.declare import read
from baton_shared.settings.logs import LogSettings
from baton_shared.settings.model import ModelSettings


async def prefetch(settings: ModelSettings, environment: Mapping[str, str]) -> ModelSettings:
    """The same settings with folders for Hub names. A restarted worker thus loads the very same files."""
    names = settings.model_folder or settings.model, settings.tokenizer or settings.model, settings.speculative_model
    if not any(is_hub_name(split_tag(name)[0]) for name in names if name):
        return _fetch(settings)
    async with spawn([__name__], environment, subprocess.PIPE) as child:
        printed, _ = await child.process.communicate()
        if code := child.process.returncode:
            raise StartupError(child.startup_error or f"The download of {settings.model} ended with status {code}.")
    return msgspec.json.decode(printed.splitlines()[-1], type=ModelSettings)


def _fetch(settings: ModelSettings) -> ModelSettings:
    folder = open_model(settings)
    refuse_before_download(folder)
    fetch_weights(folder)
    if folder.gguf and folder.gguf.mmproj:
        settings = replace(settings, mmproj=str(folder.gguf.mmproj.path))
    if draft := open_draft_model(settings):
        refuse_before_download(draft)
        fetch_weights(draft)
        settings = replace(settings, speculative_model=str(draft.location), speculative_revision=None)
    tokenizer = str(folder.other_tokenizer) if folder.other_tokenizer else None
    return replace(settings, model_folder=str(folder.location), tokenizer=tokenizer, tokenizer_revision=None)


if __name__ == "__main__":
    lifeline.hold()
    lossy_output.protect("stderr")
    set_up_logs("serve", read(LogSettings))
    try:
        print(msgspec.json.encode(_fetch(read(ModelSettings))).decode())
    except StartupError as error:
        lifeline.tell_refusal(str(error))
        sys.exit(STARTUP_EXIT_CODE)
