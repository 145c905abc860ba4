"""`baton check`: says what a model is and whether it will load here, from its configs and headers alone.

With --device and no model it reports on the machine instead.
"""

from baton_engine import inspection as engine
from baton_preprocess import inspection as preprocess
from baton_shared.model.folder import open_model
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings


def run() -> None:
    """Each finding is printed as it is made, so a refusal comes after all that is in order."""
    if not (settings := read(ModelSettings)).model:
        from baton_engine.device_report import report_device

        report_device(_say)
        return
    folder = open_model(settings)
    _say("Model", f"{folder.name} at {folder.commit}" if folder.commit else str(folder.location.absolute()))
    model = engine.inspect(folder, engine.EngineConfig(), _say)
    preprocess.inspect(folder, preprocess.PreprocessConfig(), _say)
    model.estimate_memory(_say)
    _say("Verdict", "it will load here" if model.tensors else "it will load here if its tensors are as its config says")


def _say(topic: str, finding: str) -> None:
    print(f"{topic:<13}{finding}", flush=True)
