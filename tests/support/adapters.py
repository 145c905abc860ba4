"""Makes random LoRA adapters with peft, and rewrites them as mistral-finetune saves them."""

import json
import warnings

import torch

from tests.support.checkpoints import write_json
from tests.support.models import transformers_model
from tests.support.rewrites import native_tensors, save_tensors, tensors_of


def peft_adapter(base, path, seed=0, strength=0.1, **options):
    """Save an adapter for the checkpoint `base`, and return peft's model with it. `options` are LoraConfig's."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(transformers_model(base), config).eval()
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.data = torch.randn(parameter.shape, generator=generator) * strength
        model.save_pretrained(path, save_embedding_layers=False)
    return model


def native_adapter(peft_path, path, head_size):
    config = json.loads((peft_path / "adapter_config.json").read_text())
    tensors = tensors_of(peft_path, "adapter_model.safetensors")
    path.mkdir(parents=True)
    plain = {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}
    save_tensors(path, native_tensors(plain, head_size), "lora.safetensors")
    lora = {"enable": True, "rank": config["r"], "dropout": 0.0, "scaling": config["lora_alpha"] / config["r"]}
    write_json(path / "params.json", {"lora": lora})
    return path
