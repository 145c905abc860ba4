"""Runs one detok worker until it has drained."""

from baton_detok.detokenizer import Detokenizer
from baton_detok.service import DetokService
from baton_shared.messages.detok import ToDetok
from baton_shared.model.folder import open_model
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings
from baton_shared.tokenizer.load import load_tokenizer
from baton_shared.worker.worker import Worker


def run() -> None:
    settings = read(ModelSettings)
    folder = open_model(settings)
    worker = Worker("detok", ToDetok, folder)
    service = DetokService(worker)
    with worker.serving(service):
        service.start(Detokenizer(load_tokenizer(folder, settings).vocabulary))
        worker.drained.wait()
