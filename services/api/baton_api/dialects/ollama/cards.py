"""What Ollama's clients are told about a model. It comes from the model's files, so nothing is loaded for it."""

import asyncio
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from math import prod

from baton_api.generation.deployment import Deployment
from baton_api.http.exchange import Json
from baton_shared.errors import StartupError
from baton_shared.markup_formats import REASONING_FORMATS
from baton_shared.model.folder import ModelFolder
from baton_shared.model.headers import TensorInfo, read_header
from baton_shared.model.templates import read_template_setting

MISTRAL_TOKENIZER = re.compile(r"tekken\.json|tokenizer\.model\.v.*")  # It has a chat format, but no template.
THINKING_SWITCHES = ("enable_thinking", "reasoning_effort")
# Those whose vision tower Baton runs. A test keeps this the same as preprocess's table, which an API cannot import.
PICTURE_MODEL_TYPES = {
    *("idefics3", "smolvlm", "gemma3", "gemma4", "gemma4_unified", "mistral3", "mllama"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
}


@dataclass(frozen=True)
class ModelCard:
    family: str
    num_bytes: int  # 0 where the weights are on other hosts, and so is `num_parameters`
    num_parameters: int
    details: Json
    capabilities: list[str]
    template: str
    has_template: bool

    @property
    def never_thinks(self) -> bool:
        return bool(self.template) and "thinking" not in self.capabilities


async def card_of(deployment: Deployment) -> ModelCard:
    return await asyncio.to_thread(_read_card, deployment)


async def digest_of(deployment: Deployment) -> str:
    """Of the weights that are served now, which a trainer may have replaced."""
    fingerprint = await asyncio.to_thread(lambda: deployment.fleet.engines.model.fingerprint)
    return sha256(fingerprint.encode()).hexdigest()


@cache
def _read_card(deployment: Deployment) -> ModelCard:
    folder = deployment.folder
    given = folder.settings.chat_template
    templates = read_template_setting(given) if given else folder.chat_templates()
    template = templates.default if templates else ""
    has_template = bool(template) or any(map(MISTRAL_TOKENIZER.fullmatch, folder.files))
    family = str(folder.config.get("model_type", "unknown"))
    num_bytes, tensors = _stored_weights(folder)
    counts = Counter[str]()
    for tensor in tensors:
        counts[tensor.dtype] += prod(tensor.shape)
    packing = None if folder.gguf else (folder.config.get("quantization_config") or {}).get("quant_method")
    total, main_dtype = counts.total(), max(counts, key=counts.__getitem__, default="")
    size = f"{total / 1e9:.1f}B" if total >= 1e9 else f"{total / 1e6:.2f}M"
    details = {
        "parent_model": "",
        "format": "gguf" if folder.gguf else "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": size if total and not packing else "",  # Packed tensors have other shapes.
        "quantization_level": str(packing or (folder.gguf and folder.gguf.file_type) or main_dtype),
    }
    capabilities = _capabilities(folder, template, has_template)
    return ModelCard(family, num_bytes, total, details, capabilities, template, has_template)


def _stored_weights(folder: ModelFolder) -> tuple[int, list[TensorInfo]]:
    try:
        paths = [folder.path / file for file in folder.weight_files]
        num_bytes = sum(path.stat().st_size for path in paths)
        if folder.gguf:
            return num_bytes, list(folder.gguf.tensors.values())
        return num_bytes, [
            each for path in paths if path.suffix == ".safetensors" for each in read_header(path).values()
        ]
    except (OSError, StartupError):
        return 0, []


def _capabilities(folder: ModelFolder, template: str, has_template: bool) -> list[str]:
    """Any chat model can call tools, since Baton describes them itself where a template does not."""
    if folder.pooling:
        return ["embedding"] if folder.pooling.task == "embed" else []
    formats = REASONING_FORMATS.values()
    markers = [each.opening for each in formats] + [each.closing for each in formats if not each.next_message]
    has = {
        "completion": folder.config.get("model_type") != "whisper",
        "tools": has_template,
        "thinking": any(marker in template for marker in (*markers, *THINKING_SWITCHES)),
        "vision": _reads_pictures(folder),
    }
    return [name for name, is_there in has.items() if is_there]


def _reads_pictures(folder: ModelFolder) -> bool:
    if folder.settings.language_model_only or folder.settings.model_impl == "transformers":
        return False
    return "image" in folder.tower_kinds and folder.config.get("model_type") in PICTURE_MODEL_TYPES
