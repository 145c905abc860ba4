"""Loads all that preprocess needs of a model, or refuses it. `inspect` is the one way in for start-up and `check`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton_preprocess.chat.interface import NoChat
from baton_preprocess.chat.template import TemplateEncoder
from baton_preprocess.preparer import Preparer
from baton_shared.markup_formats import TOOL_FORMATS
from baton_shared.model.folder import ModelFolder
from baton_shared.settings.declare import read
from baton_shared.settings.markup import MarkupSettings
from baton_shared.settings.media import MediaSettings
from baton_shared.tokenizer.load import find_tokenizer


@dataclass(frozen=True)
class PreprocessConfig:
    """Settings that are left out come from the environment."""

    markup: MarkupSettings = field(default_factory=lambda: read(MarkupSettings))
    media: MediaSettings = field(default_factory=lambda: read(MediaSettings))


def inspect(
    folder: ModelFolder, settings: PreprocessConfig, report: Callable[[str, str], None] = lambda topic, finding: None
) -> Preparer:
    """`report` is given each topic and what was found."""
    preparer = Preparer(folder, settings.markup, settings.media)
    file, is_mistral = find_tokenizer(folder)
    reader = " through mistral-common" if is_mistral else ""
    tokenizer = f"{file.name}{reader}, {preparer.num_tokens:,} tokens"
    if folder.pooling:
        report("Tokenizer", tokenizer)
        report("Prompts", ", ".join(name for name, prompt in folder.pooling.prompts.items() if prompt) or "none")
        return preparer
    report("Tokenizer", f"{tokenizer}; answers end at {folder.end_token_ids}")
    if isinstance(preparer.chat_encoder, NoChat):
        report("Template", "none, so it serves only completions; --chat-template adds one")
        return preparer
    if isinstance(preparer.chat_encoder, TemplateEncoder):
        report("Template", "from --chat-template" if folder.settings.chat_template else "the model's own")
    else:
        report("Template", "mistral-common's chat encoding")
    parser = next(name for name, formats in TOOL_FORMATS.items() if preparer.tool_format in formats)
    report("Tools", f"calls are read as with --tool-call-parser {parser}")
    return preparer
