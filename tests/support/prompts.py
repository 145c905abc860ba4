"""Prepares prompts in the test's own process."""

import asyncio

from baton_preprocess.preparer import Preparer
from baton_shared.messages.preprocess import Prepare, TextPart, Turn
from baton_shared.settings.markup import MarkupSettings
from tests.support.tokenizer_folders import open_folder


def say(role, *texts, **more):
    return Turn(role, [TextPart(text) for text in texts], **more)


class Prompts:
    def __init__(self, path, markup=None, **settings):
        self._preparer = Preparer(open_folder(path, **settings), MarkupSettings(**markup or {}))

    def prepare(self, given, **fields):
        async def run(step, size, **_):
            return step()

        return asyncio.run(self._preparer.prepare(Prepare(0, given, **fields), run))[0]

    def ids(self, given):
        return self.prepare(given).prompt.token_ids
