"""Runs one engine replica."""

import gc
from dataclasses import replace
from pathlib import Path

from baton_engine.gpu_claims import claim_gpus
from baton_engine.server import EngineServer
from baton_shared.messages.engine import ToEngine
from baton_shared.model.folder import open_model
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.declare import read
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.worker import Worker


def run() -> None:
    folder = open_model(read(ModelSettings))
    worker = Worker("engine", ToEngine, folder)
    server = EngineServer(worker)
    settings, devices = read(EngineSettings), read(DeviceSettings)
    with worker.serving(server):
        if devices.gpu_claims:
            claim_gpus(Path(devices.gpu_claims), 1)
            # What it now sees is all its own.
            settings, devices = replace(settings, local_engines=1), replace(devices, local_rank=0)
        # torch takes seconds to import, and meanwhile the probes and the APIs already hear "loading". Collecting
        # garbage would only slow that, and later would walk all those objects in the middle of a step.
        gc.disable()
        from baton_engine.startup import start_engine

        gc.freeze()
        gc.enable()
        core, info = start_engine(folder, settings, read(AdapterSettings), worker.advance, devices)
        gc.freeze()
        server.run(core, info)
