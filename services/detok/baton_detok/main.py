"""Runs one detok worker until it has drained."""

from baton_detok.detokenizer import Detokenizer
from baton_detok.service import DetokService
from baton_shared.messages.detok import ToDetok
from baton_shared.model.folder import open_model
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings
from baton_shared.tokenizer.load import load_tokenizer
from baton_shared.worker import Worker


def run() -> None:
    folder = open_model(read(ModelSettings))
    worker = Worker("detok", ToDetok, folder)
    service = DetokService(worker)
    with worker.serving(service):
        service.start(Detokenizer(load_tokenizer(folder).vocabulary))
        worker.drained.wait()
