"""`baton check`: says what a model is and whether it will load here, from its configs and headers alone."""

from baton_engine import inspection as engine
from baton_preprocess.chat.interface import NoChat, load_chat_encoder
from baton_preprocess.chat.template import TemplateEncoder
from baton_shared.model.folder import ModelFolder, open_model
from baton_shared.settings.declare import read
from baton_shared.settings.model import ModelSettings
from baton_shared.tokenizer.load import find_tokenizer, load_tokenizer


def run() -> None:
    """Each finding is printed as it is made, so a refusal comes after all that is in order."""
    folder = open_model(read(ModelSettings))
    _say("Model", f"{folder.name} at {folder.commit}" if folder.commit else str(folder.path.absolute()))
    model = engine.inspect(folder, engine.EngineConfig(), _say)
    _check_tokenizer(folder)
    model.estimate_memory(_say)
    _say("Verdict", "it will load here" if model.tensors else "it will load here if its tensors are as its config says")


def _check_tokenizer(folder: ModelFolder) -> None:
    file, is_mistral = find_tokenizer(folder)
    tokenizer = load_tokenizer(folder)
    reader = " through mistral-common" if is_mistral else ""
    tokens = len(tokenizer.vocabulary.token_bytes)
    _say("Tokenizer", f"{file.name}{reader}, {tokens:,} tokens; answers end at {folder.end_token_ids}")
    encoder = load_chat_encoder(folder, tokenizer)
    if isinstance(encoder, NoChat):
        _say("Template", "none, so it serves only completions; --chat-template adds one")
    elif isinstance(encoder, TemplateEncoder):
        _say("Template", "from --chat-template" if folder.settings.chat_template else "the model's own")
    else:
        _say("Template", "mistral-common's chat encoding")


def _say(topic: str, finding: str) -> None:
    print(f"{topic:<13}{finding}", flush=True)
