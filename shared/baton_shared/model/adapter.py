"""Finds a LoRA adapter's files, on disk or on the Hub, and names the adapter by their content."""

from dataclasses import dataclass
from hashlib import blake2b, file_digest
from pathlib import Path

from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.engine import Adapter
from baton_shared.model.folder import locate
from baton_shared.model.headers import read_header
from baton_shared.model.templates import TEMPLATE_FILES, find_adapter_templates
from baton_shared.model.text import read_json

# Each weights file and the config that goes with it, best first.
FORMATS = {
    "adapter_model.safetensors": "adapter_config.json",
    "lora.safetensors": "params.json",
    "adapter_model.bin": "adapter_config.json",
}


@dataclass(frozen=True)
class AdapterFiles:
    weights: Path
    config: Path

    @property
    def is_peft(self) -> bool:
        return self.config.name == "adapter_config.json"


def adapter_files(folder: Path) -> AdapterFiles:
    for place in (folder, folder / "consolidated"):  # mistral-finetune saves into the latter
        for weights, config in FORMATS.items():
            if (place / weights).is_file():
                if not (place / config).is_file():
                    raise StartupError(f"{place} has {weights} but not {config}, which holds the adapter's scaling.")
                return AdapterFiles(place / weights, place / config)
    raise StartupError(f"{folder} is not a LoRA adapter: it has none of {', '.join(FORMATS)}.")


def adapter_digest(files: AdapterFiles) -> str:
    """A --lora-registry stores these, so what goes into one must never change."""
    with files.weights.open("rb") as weights:
        digest = file_digest(weights, blake2b)
    digest.update(repr(read_json(files.config)).encode())
    return digest.hexdigest()[:32]


def open_adapter(name: str, download_dir: str | None = None) -> Adapter:
    """Raises `RequestError`. It may download and reads every byte, so an event loop calls it in a thread.

    Whether the adapter fits the model is for an engine to say.
    """
    try:
        if Path(name).name in FORMATS:
            name = str(Path(name).absolute().parent)
        folder, snapshot = locate(name, [*FORMATS.values(), *TEMPLATE_FILES], None, download_dir)
        if snapshot:
            snapshot.fetch_weights([file for file in FORMATS if file in snapshot.files][:1])
        files = adapter_files(folder.absolute())
        if files.weights.suffix == ".safetensors":
            read_header(files.weights)
        digest = adapter_digest(files)
        templates = find_adapter_templates(files.weights.parent)
    except (StartupError, OSError) as error:
        raise RequestError(str(error), param="lora_path") from None
    return Adapter(str(files.weights.parent), digest, templates)
