"""The table of llama.cpp's architectures. The names of their tensors are in the engine's models/gguf_layouts.py."""

from baton_shared.errors import StartupError
from baton_shared.model.gguf.checkpoint import GgufCheckpoint
from baton_shared.model.gguf.config import Config
from baton_shared.model.gguf.dense import DENSE
from baton_shared.model.gguf.encoders import ENCODERS, pooling_keys
from baton_shared.model.gguf.hybrids import HYBRIDS
from baton_shared.model.gguf.mixtures import MIXTURES
from baton_shared.model.gguf.towers import with_tower

# By `general.architecture`.
ARCHITECTURES = DENSE | MIXTURES | HYBRIDS | ENCODERS


def translate_gguf(checkpoint: GgufCheckpoint) -> Config:
    if checkpoint.architecture not in ARCHITECTURES:
        raise StartupError(
            f"{checkpoint.path} has the architecture {checkpoint.architecture[:80]!r}, and from GGUF Baton loads only "
            f"{', '.join(ARCHITECTURES)}. Fetch the original safetensors repository, whose name usually lacks -GGUF."
        )
    if rotated := [key for key in checkpoint.keys if ".hadamard." in key]:
        raise StartupError(
            f"{checkpoint.path} has weights that expect rotated inputs ({rotated[0][:80]}), which is not implemented. "
            "Fetch another quantization of the model, such as Q4_K_M or Q8_0."
        )
    config = ARCHITECTURES[checkpoint.architecture].translate(checkpoint, pooling_keys)
    return with_tower(checkpoint, checkpoint.mmproj, config) if checkpoint.mmproj else config
