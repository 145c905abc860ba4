"""The table of commands, and of the settings that each takes."""

from dataclasses import dataclass

from baton_shared.settings.access import AccessSettings, TracingSettings
from baton_shared.settings.adapters import AdapterSettings
from baton_shared.settings.api import ApiSettings, WorkerAddresses
from baton_shared.settings.catalog import CatalogSettings, LoadingSettings
from baton_shared.settings.client import (
    BatchSettings,
    BenchSettings,
    ChatSettings,
    ClientSettings,
    ListSettings,
    StatusSettings,
)
from baton_shared.settings.device import DeviceSettings
from baton_shared.settings.engine import EngineSettings
from baton_shared.settings.links import LinkSettings, WorkerSettings
from baton_shared.settings.logs import LogSettings
from baton_shared.settings.markup import MarkupSettings
from baton_shared.settings.media import MediaSettings
from baton_shared.settings.model import ModelSettings
from baton_shared.settings.parallel import ParallelSettings
from baton_shared.settings.store import StoreSettings
from baton_shared.settings.supervisor import ReplicaCounts

EVERY_SERVICE = (ModelSettings, LinkSettings, LogSettings)
API = (ApiSettings, AccessSettings, TracingSettings, AdapterSettings, StoreSettings)
PREPROCESS = (MarkupSettings, MediaSettings)
ENGINE = (EngineSettings, DeviceSettings, ParallelSettings, AdapterSettings)
OWN_SERVER = (ModelSettings, ApiSettings, *ENGINE, *PREPROCESS, ReplicaCounts)  # the one that a batch starts


@dataclass(frozen=True)
class Command:
    help: str
    module: str  # has `run()`, which reads the settings from the environment; imported only when it is run
    groups: tuple[type, ...]
    positional: str | None = "model"  # the setting that may be given without its flag
    examples: tuple[tuple[str, str], ...] = ()  # each a purpose and its arguments; the help opens with them
    most_used: tuple[str, ...] = ()  # the flags that the help lists before all others
    stray_advice: str = ""  # for one who gives it a value that belongs to no flag


COMMANDS = {
    "serve": Command(
        "Serve one model or several, or with none named, those that `baton list` shows.",
        "baton_cli.serve",
        (ModelSettings, CatalogSettings, LoadingSettings, *API, *ENGINE, *PREPROCESS, ReplicaCounts, *EVERY_SERVICE),
        examples=(
            ("A small chat model, with a web page at http://127.0.0.1:8000", "HuggingFaceTB/SmolLM2-360M-Instruct"),
            ("A model in 4 bits", "HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M"),
            ("A chat model and an embedder", "./my-model sentence-transformers/all-MiniLM-L6-v2"),
            ("For other machines, with a key for each person", "./my-model --host 0.0.0.0 --keys-file keys.yaml"),
        ),
        most_used=("--host", "--port", "--api-key", "--served-model-name", "--max-model-len", "--quantization"),
    ),
    "chat": Command(
        "Talk to a running server.",
        "baton_cli.chat",
        (ClientSettings, ChatSettings),
        None,
        stray_advice="Put a question after -q, and a model's name after --model",
    ),
    "status": Command(
        "Show each replica of a running server.", "baton_cli.status", (ClientSettings, StatusSettings), None
    ),
    "batch": Command(
        "Answer a file of requests in OpenAI's batch format.",
        "baton_cli.batch.main",
        (BatchSettings, ClientSettings, *OWN_SERVER, LogSettings),
        "input_file",
    ),
    "check": Command(
        "Say what a model is and whether it will load here, without its weights. With only --device, try the device.",
        "baton_cli.check",
        (ModelSettings, *ENGINE, *PREPROCESS, LogSettings),
        stray_advice="It checks one model at a time",
    ),
    "api": Command("Run one API replica.", "baton_api.main", (*EVERY_SERVICE, CatalogSettings, *API, WorkerAddresses)),
    "preprocess": Command(
        "Run one preprocess replica.", "baton_preprocess.main", (*EVERY_SERVICE, *PREPROCESS, WorkerSettings)
    ),
    "engine": Command("Run one engine replica.", "baton_engine.main", (*EVERY_SERVICE, *ENGINE, WorkerSettings)),
    "detok": Command("Run one detok replica.", "baton_detok.main", (*EVERY_SERVICE, WorkerSettings)),
    "download": Command(
        "Fetch a model, to serve it later with no network.", "baton_cli.download", (ModelSettings, LogSettings)
    ),
    "pull": Command("Another name for `baton download`.", "baton_cli.download", (ModelSettings, LogSettings)),
    "list": Command(
        "Show the models that have been downloaded, and whether each loads here.",
        "baton_cli.list_models",
        (ListSettings,),
        None,
    ),
    "bench": Command(
        "Measure any OpenAI-compatible server under load.", "baton_cli.bench.main", (BenchSettings,), "urls"
    ),
}
