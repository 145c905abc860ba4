"""Sorts every causal model type of transformers into native, fallback and refused, and checks each that is served.

    python -m bench.model_types [TYPE ...] [--model-impl transformers] [--results FILE]

Each type gets a tiny config, and is served without any tower. Unless Baton refuses that, it gets a float32 checkpoint
with every tensor disturbed, whose logprobs are compared with those of transformers' eager attention: in chunks, past
any window, while decoding, and beside other sequences. The exit status is 1 if any type is served wrongly. With
--results, a run that was interrupted goes on where it stopped.
"""

import argparse
import json
import logging
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from baton_engine.loading.architecture import read_architecture
from baton_engine.models.decoder import Decoder
from baton_shared.errors import StartupError
from baton_shared.model.folder import open_model
from baton_shared.settings.model import ModelSettings
from tests.support.any_model import save_tiny_config, save_weights
from tests.support.models import Sequence, distance, load, logits_of, random_ids

TOLERANCE = 0.003
NEED_MEDIA = ("mllama", "whisper")


def refusal(path: Path, model_impl: str) -> str | None:
    """Why Baton refuses the folder's config, if it does."""
    (path / "model.safetensors").touch()
    try:
        read_architecture(open_model(ModelSettings(str(path), model_impl=model_impl, language_model_only=True)))
    except StartupError as error:
        return str(error).rpartition("cannot serve: ")[2].rpartition("config.json, ")[2]
    return None


def sort(kind: str, path: Path, model_impl: str) -> tuple[str, str]:
    """(the verdict, and the largest difference of a logprob or else the cause)."""
    if kind in NEED_MEDIA:
        return "unchecked", "native, and compared with its tower in tests/engine/models/test_media.py"
    ids = random_ids(70)
    try:
        config = save_tiny_config(path, kind)
        cause = refusal(path, model_impl)
        if cause and not cause.startswith("it fails"):  # A failure may be the tiny config's own fault.
            return "refused", cause
        save_weights(path, config)
        own = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
        expected = logits_of(own, ids)
    except Exception as error:
        with suppress(Exception):  # A refusal needs no weights, so the type's full-size config will do.
            transformers.CONFIG_MAPPING[kind]().save_pretrained(path)
            if cause := refusal(path, model_impl):
                return "refused", cause
        return "unchecked", f"transformers cannot run its tiny config: {error!r}"
    try:
        driver = load(path, model_impl=model_impl, language_model_only=True)
    except StartupError as error:
        return "refused", cause or str(error).rpartition("cannot be loaded: ")[2]
    sequences = [Sequence(ids[::-1]), Sequence(ids), Sequence(ids[:12])]
    found = [*driver.together(sequences, [30, 7, 1])[1:], driver.logits(ids)]
    difference = max(distance(logits, expected[: len(logits)]) for logits in found)
    verdict = "native" if isinstance(driver.model, Decoder) else "fallback"
    return verdict if difference < TOLERANCE else "WRONG", f"{difference:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--model-impl", default="auto")
    parser.add_argument("--results", type=Path)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for kind in options.types:
        if kind not in results:
            with tempfile.TemporaryDirectory() as path:
                try:
                    results[kind] = sort(kind, Path(path), options.model_impl)
                except Exception as error:
                    results[kind] = "CRASHED", repr(error)
            if options.results:
                options.results.write_text(json.dumps(results))
        print(f"{kind:<28}{results[kind][0]:<11}{results[kind][1][:300]}", flush=True)
    counts = Counter(results[kind][0] for kind in options.types)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    return 1 if counts["WRONG"] or counts["CRASHED"] else 0


if __name__ == "__main__":
    sys.exit(main())
