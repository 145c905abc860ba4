"""Each family's processor, which gives the same ids and pixels as its reference. A new one is a file and a line here.

They use Pillow and numpy alone: transformers' own would bring torch into every preprocess worker.
"""

from collections.abc import Callable

from baton_preprocess.media.processors.idefics3 import Idefics3Processor
from baton_preprocess.media.processors.interface import Model, Processor
from baton_preprocess.media.processors.mllama import MllamaProcessor
from baton_preprocess.media.processors.qwen2_vl import Qwen2VlProcessor
from baton_preprocess.media.processors.voxtral import VoxtralProcessor
from baton_preprocess.media.processors.whisper import WhisperProcessor
from baton_shared.errors import StartupError

PROCESSORS: dict[str, Callable[[Model], Processor]] = {
    "idefics3": Idefics3Processor,
    "smolvlm": Idefics3Processor,
    "qwen2_vl": Qwen2VlProcessor,
    "qwen2_5_vl": Qwen2VlProcessor,
    "mllama": MllamaProcessor,
    "voxtral": VoxtralProcessor,
    "whisper": WhisperProcessor,
}


def load_processor(model: Model) -> Processor | None:
    """None for a model that reads only text."""
    if family := PROCESSORS.get(model.folder.config.get("model_type", "")):
        return family(model)
    if model.kwargs:
        raise StartupError(f"--mm-processor-kwargs is set, but {model.folder.name} takes no images or audio.")
    return None
