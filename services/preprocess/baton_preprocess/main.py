"""Runs one preprocess worker until it has drained."""

import asyncio

import uvloop

from baton_preprocess.preparer import Preparer
from baton_preprocess.service import PreprocessService
from baton_shared.messages.preprocess import ToPreprocess
from baton_shared.model.folder import open_model
from baton_shared.settings.declare import read
from baton_shared.settings.markup import MarkupSettings
from baton_shared.settings.media import MediaSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.worker import Worker


def run() -> None:
    folder = open_model(read(ModelSettings))
    worker = Worker("preprocess", ToPreprocess, folder)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        service = PreprocessService(worker, runner.get_loop())
        with worker.serving(service):
            runner.run(service.serve(Preparer(folder, read(MarkupSettings), read(MediaSettings))))
