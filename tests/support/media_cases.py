"""Requests with pictures or audio for an engine in the test's process, and transformers' logprobs for them."""

from dataclasses import dataclass

import numpy as np
import torch
import transformers
from msgspec.structs import replace
from transformers.models.mllama import processing_mllama

from baton_shared.links.tensors import detach
from baton_shared.messages.prompt import Prompt
from tests.support.engines import ask
from tests.support.media_checkpoints import AUDIO_FAMILIES, CLASSES
from tests.support.media_files import photo
from tests.support.models import random_ids
from tests.support.processor_folders import open_processor, process

TOP = 20
IMAGE_PROCESSORS = {
    "idefics3": "Idefics3",
    "qwen2_vl": "Qwen2VL",
    "qwen2_5_vl": "Qwen2VL",
    "qwen3_vl": "Qwen2VL",
    "qwen3_vl_moe": "Qwen2VL",
    "qwen3_5": "Qwen2VL",
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
    "gemma4_unified": "Gemma4",
    "mistral3": "Pixtral",
    "mllama": "Mllama",
}
# What transformers' processor of a whole prompt passes on. Gemma 4 12B's has no version for Pillow, and gives what
# Gemma 4's does with patches as large as the pooled ones.
IMAGE_PROCESSOR_OPTIONS = {
    "mistral3": {"patch_size": 16},
    "gemma4_unified": {"patch_size": 6, "pooling_kernel_size": 1},
}


@dataclass
class Case:
    prompt: Prompt
    frames: list
    parts: list


def run(engine, *cases, max_tokens=6, adapter=None, **sampling):
    """Each case's `Answer`."""
    request = ask([], max_tokens, logprobs=TOP, **{"temperature": 0} | sampling)
    requests = [replace(request, prompt=case.prompt, adapter=adapter) for case in cases]
    return engine.run(*requests, frames=[case.frames for case in cases])


def text_case(length=21, seed=0):
    return Case(Prompt([100 + each for each in random_ids(length, 200, seed)]), [], [])


class Reference:
    """Makes a checkpoint's cases with Baton's processor. transformers gets the pictures through its own."""

    def __init__(self, path, family, **processor_kwargs):
        self.path, self.family, self._kwargs = path, family, processor_kwargs
        self.processor = open_processor(path, processor_kwargs)
        kind = getattr(transformers, CLASSES[family])
        self.model, report = kind.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"]

    def part(self, seed):
        """Even and odd seeds give different sizes."""
        if self.family in AUDIO_FAMILIES:
            return np.random.default_rng(seed).normal(0, 0.1, 50_000 if seed % 2 else 20_000).astype(np.float32)
        return photo(*((50, 25) if seed % 2 else (100, 150)), seed)

    def case(self, *turns):
        """Each turn lists strings and parts."""
        parts = [part for turn in turns for part in turn if not isinstance(part, str)]
        if self.family != "whisper":
            return Case(*process(self.processor, *turns), parts)
        # It hears one window, and the text stands for what it has written.
        text = "".join(part for turn in turns for part in turn if isinstance(part, str))
        return Case(*self.processor.window_prompt(self.processor.cut(parts[0]).pieces[0], list(text.encode())), parts)

    def distance(self, case, answer):
        """The largest difference in any logprob that the answer reports."""
        assert answer.error is None and len(answer.logprobs) == len(answer.token_ids) > 0
        ids = case.prompt.token_ids + answer.token_ids[:-1]
        with torch.no_grad():
            expected = self.model(**self._inputs(case, ids), use_cache=False).logits[0].log_softmax(-1)
        reported = [*(answer.prompt_logprobs or []), *answer.logprobs]
        rows = zip(reported, expected[-len(reported) :], strict=True)
        return max(float((row[x.top_ids] - torch.tensor(x.top_logprobs)).abs().max()) for x, row in rows)

    def _inputs(self, case, ids):
        inputs = {"decoder_input_ids" if self.family == "whisper" else "input_ids": torch.tensor([ids])}
        if not case.parts:
            return inputs
        if self.family in AUDIO_FAMILIES:
            windows = [detach(case.frames, unit.tensors["features"]) for unit in case.prompt.media]
            return inputs | {"input_features": torch.from_numpy(np.stack(windows))}
        kind = getattr(transformers, f"{IMAGE_PROCESSORS[self.family]}ImageProcessorPil")
        options = IMAGE_PROCESSOR_OPTIONS.get(self.family, {}) | self._kwargs
        inputs |= kind.from_pretrained(self.path, **options)([case.parts], return_tensors="pt")
        for counts in ("num_crops", "num_soft_tokens_per_image"):
            inputs.pop(counts, None)
        slot = self.model.config.image_token_id
        if self.family == "mllama":
            spans = processing_mllama.get_cross_attention_token_mask(ids, slot)
            tiles = np.asarray(inputs.pop("num_tiles")).tolist()
            mask = processing_mllama.convert_sparse_cross_attention_mask_to_dense([spans], tiles, 4, len(ids))
            return inputs | {"cross_attention_mask": torch.tensor(mask)}
        # transformers would take a placeholder in a random model's answer for one more picture.
        assert slot not in ids[len(case.prompt.token_ids) :]
        if self.family in ("idefics3", "mistral3"):
            return inputs
        is_picture = (inputs["input_ids"] == slot).int()
        if self.family == "gemma4_unified":
            # Its `forward` lets full layers look ahead too, unlike the masks that it makes for `generate`.
            masks = self.model.create_masks_for_generate(
                self.model.config, torch.zeros(1, len(ids), 1), None, None, None, mm_token_type_ids=is_picture
            )
            return inputs | {"attention_mask": masks}
        return inputs | {"token_type_ids" if self.family == "gemma3" else "mm_token_type_ids": is_picture}
