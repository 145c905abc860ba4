"""Writes the files that a media model's processor reads, with tiny tokenizers, and opens a processor on them."""

import base64
import json
from pathlib import Path

from tokenizers import Tokenizer

from baton_preprocess.chat.interface import load_chat_encoder
from baton_preprocess.media.processors import load_processor
from baton_preprocess.media.processors.interface import Model
from baton_shared.messages.preprocess import Chat, MediaPart, TextPart, Turn
from baton_shared.tokenizer.load import load_tokenizer
from tests.support.checkpoints import VOCAB_SIZE, write_json, write_tokenizer
from tests.support.tokenizer_folders import open_folder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# For each family: the tokens that follow the tiny vocabulary, what its template writes for a picture, and its options.
PICTURE_FAMILIES = {
    "idefics3": (
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        "<image>",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "qwen2_vl": (QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>", {"min_pixels": 3136, "max_pixels": 50176}),
    "mllama": (["<|image|>"], "<|image|>", {"size": {"height": 28, "width": 28}, "max_image_tiles": 4}),
    "gemma3": (
        ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
        "<start_of_image>",
        {"size": {"height": 40, "width": 40}, "do_pan_and_scan": None},
    ),
    "gemma4": (["<|image>", "<|image|>", "<image|>"], "<|image|>", {"patch_size": 2, "max_soft_tokens": 70}),
    "mistral3": (["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]", {"size": {"longest_edge": 96}, "patch_size": 8}),
}
PICTURE_FAMILIES["gemma4_unified"] = PICTURE_FAMILIES["gemma4"]
PICTURE_FAMILIES["qwen2_5_vl"] = PICTURE_FAMILIES["qwen2_vl"]
PICTURE_FAMILIES["qwen3_vl"] = (
    *PICTURE_FAMILIES["qwen2_vl"][:2],
    {"size": {"shortest_edge": 4096, "longest_edge": 65536}, "patch_size": 16}
    | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
)
PICTURE_FAMILIES["qwen3_vl_moe"] = PICTURE_FAMILIES["qwen3_vl"]
PICTURE_FAMILIES["qwen3_5"] = PICTURE_FAMILIES["qwen3_vl"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)

TEKKEN_SPECIALS = 64
TEKKEN_IDS = {"[AUDIO]": 24, "[BEGIN_AUDIO]": 25, "[ARGS]": 32, "[CALL_ID]": 33, "[TRANSCRIBE]": 34}


def write_picture_files(path, family, **options):
    """The tokenizer, chat template and preprocessor config. Returns the ids of the family's own tokens, by name."""
    path = Path(path)
    tokens, picture, defaults = PICTURE_FAMILIES[family]
    write_tokenizer(path)
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "chat_template.jinja").write_text(TEMPLATE.replace("PICTURE", picture))
    write_json(path / "preprocessor_config.json", defaults | options)
    return {token: tokenizer.token_to_id(token) for token in tokens}


def write_audio_tekken(path, mel_bins=128, window_seconds=30.0):
    """Voxtral's kind of tekken.json."""
    mel = {"num_mel_bins": mel_bins, "hop_length": 160, "window_size": 400}
    audio = {"sampling_rate": 16000, "frame_rate": 12.5, "chunk_length_s": window_seconds, "audio_encoding_config": mel}
    _write_tekken(path, "v7", audio=audio)


def write_picture_tekken(path, version="v7"):
    """Mistral 3's kind of tekken.json, for the tiny checkpoint's tower."""
    _write_tekken(path, version, image={"image_patch_size": 8, "max_image_size": 96, "spatial_merge_size": 2})


def _write_tekken(path, version, **sections):
    """With VOCAB_SIZE tokens: the special ones, and then every byte."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    names = {entry["rank"]: str(entry["token_str"].value) for entry in Tekkenizer.DEPRECATED_SPECIAL_TOKENS}
    names |= {rank: name for name, rank in TEKKEN_IDS.items()}
    names |= {36: "[MODEL_SETTINGS]", 37: "[/MODEL_SETTINGS]"}
    sizes = {"default_vocab_size": VOCAB_SIZE, "num_vocab_tokens": 256, "default_num_special_tokens": TEKKEN_SPECIALS}
    tekken = {
        "config": {"pattern": r"\s?\S+|\s+", "version": version} | sizes,
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": names.get(rank, f"<SPECIAL_{rank}>"), "is_control": True}
            for rank in range(TEKKEN_SPECIALS)
        ],
    }
    if version == "v15":
        tekken["model_settings_builder"] = {}
    Path(path, "tekken.json").write_text(json.dumps(tekken | sections))


def open_processor(path, kwargs=None, **settings):
    folder = open_folder(path, **settings)
    tokenizer = load_tokenizer(folder)
    return load_processor(Model(folder, tokenizer, load_chat_encoder(folder, tokenizer), kwargs or {}))


def process(processor, *turns, low_detail=False):
    """(prompt, frames). Each turn lists strings and decoded media; the user and the assistant take turns."""
    chat = Chat([])
    for index, parts in enumerate(turns):
        parts = [TextPart(part) if isinstance(part, str) else MediaPart(processor.kind, "", "part") for part in parts]
        chat.turns.append(Turn("assistant" if index % 2 else "user", parts))
    media = [part for parts in turns for part in parts if not isinstance(part, str)]
    return processor.prompt(chat, [processor.cut(each, low_detail) for each in media])
