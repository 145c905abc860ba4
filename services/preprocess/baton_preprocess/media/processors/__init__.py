"""Each family's processor, which gives the same ids and pixels as its reference. A new one is a file and a line here.

They use Pillow and numpy alone: transformers' own would bring torch into every preprocess worker.
"""

import logging

from baton_preprocess.media.processors.gemma3 import Gemma3Processor
from baton_preprocess.media.processors.gemma4 import Gemma4Processor
from baton_preprocess.media.processors.idefics3 import Idefics3Processor
from baton_preprocess.media.processors.interface import Model, Processor, ProcessorClass
from baton_preprocess.media.processors.mllama import MllamaProcessor
from baton_preprocess.media.processors.pixtral import PixtralProcessor
from baton_preprocess.media.processors.qwen2_vl import Qwen2VlProcessor, Qwen3VlProcessor
from baton_preprocess.media.processors.voxtral import VoxtralProcessor
from baton_preprocess.media.processors.whisper import WhisperProcessor
from baton_shared.errors import StartupError
from baton_shared.model.folder import ModelFolder

log = logging.getLogger(__name__)

PROCESSORS: dict[str, ProcessorClass] = {
    "idefics3": Idefics3Processor,
    "smolvlm": Idefics3Processor,
    "qwen2_vl": Qwen2VlProcessor,
    "qwen2_5_vl": Qwen2VlProcessor,
    "qwen3_vl": Qwen3VlProcessor,
    "qwen3_vl_moe": Qwen3VlProcessor,
    "qwen3_5": Qwen3VlProcessor,
    "qwen3_5_moe": Qwen3VlProcessor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4Processor,
    "mistral3": PixtralProcessor,
    "mllama": MllamaProcessor,
    "voxtral": VoxtralProcessor,
    "whisper": WhisperProcessor,
}


def load_processor(model: Model) -> Processor | None:
    """None for a model that reads only text."""
    if _flag_that_leaves_out_towers(model.folder):
        return None
    family = PROCESSORS.get(model.folder.config.get("model_type", ""))
    if family and (family.kind == "audio" or "image" in model.folder.tower_kinds):
        return _build(family, model)
    if model.kwargs:
        raise StartupError(f"--mm-processor-kwargs is set, but {model.folder.name} takes no images or audio.")
    return None


def explain_missing_tower(folder: ModelFolder, kind: str) -> str:
    """A sentence, with a space before it, for a model whose tower for that kind of media is not run; else nothing."""
    if kind not in folder.tower_kinds:
        return ""
    if flag := _flag_that_leaves_out_towers(folder):
        return f" The server was started with {flag}."
    return f" The checkpoint has a tower for {kind} input, which Baton does not implement."


def _flag_that_leaves_out_towers(folder: ModelFolder) -> str | None:
    if folder.settings.language_model_only:
        return "--language-model-only"
    return "--model-impl transformers" if folder.settings.model_impl == "transformers" else None


def _build(family: ProcessorClass, model: Model) -> Processor:
    """A fine-tune is often saved without the file that says how pictures are cut. Its family's defaults may not fit."""
    folder = model.folder
    if family.kind == "audio" or model.stored_options or folder.config_file == "params.json":
        return family(model)
    missing = f"{folder.name} has no preprocessor_config.json"
    try:
        processor = family(model)
    except StartupError as error:
        raise StartupError(f"{missing}, and the defaults do not fit. Copy it from the base model. {error}") from None
    log.warning("%s, so pictures are cut by the family's defaults. Copy it from the base model.", missing)
    return processor
