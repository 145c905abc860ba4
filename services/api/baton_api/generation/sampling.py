"""Completes a client's sampling options from the model's generation config, and fits them to the engine."""

import logging
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from baton_api.generation.request import Request, SamplingOptions
from baton_api.validation import convert
from baton_shared.errors import RequestError, StartupError
from baton_shared.messages.engine import EngineInfo, Sampling
from baton_shared.messages.preprocess import Prepared
from baton_shared.model.end_tokens import stated_end_tokens
from baton_shared.model.folder import ModelFolder
from baton_shared.model.text import read_json
from baton_shared.settings.api import ApiSettings

log = logging.getLogger(__name__)

# Each option that a generation config may set, by its name there.
CONFIG_KEYS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")}
CONFIG_KEYS["max_new_tokens"] = "max_tokens"


class SamplingDefaults:
    def __init__(self, model: ModelFolder, settings: ApiSettings) -> None:
        config = _chosen_generation_config(model, settings.generation_config)
        self._end_token_ids = [*model.end_token_ids, *stated_end_tokens(config, "--generation-config")]
        self._processed_logprobs = settings.logprobs_mode == "processed_logprobs"
        self._values: dict[str, Any] = {}
        overrides = settings.override_generation_config or {}
        if unknown := overrides.keys() - CONFIG_KEYS.keys():
            raise StartupError(f"--override-generation-config has {min(unknown)}; it takes {', '.join(CONFIG_KEYS)}.")
        config = config | overrides
        for key, name in CONFIG_KEYS.items():
            if (value := config.get(key)) is not None:
                try:
                    self._values[name] = getattr(convert({name: value}, SamplingOptions), name)
                except RequestError as error:
                    if key in overrides:
                        raise StartupError(f"--override-generation-config: {error.message}") from None
                    log.warning("Not using %s from the model's generation config (%s)", key, error.message)

    def fill(self, options: SamplingOptions) -> dict[str, Any]:
        """The options that have a default here, from the request or else from the generation config."""
        given = {name: value for name in CONFIG_KEYS.values() if (value := getattr(options, name)) is not None}
        return self._values | given

    def apply(self, request: Request, prepared: Prepared, limits: EngineInfo) -> Sampling:
        """For one prompt: with no seed given, each prompt of a batch draws its own."""
        options = request.sampling
        values = self.fill(options)
        tokens_left = limits.max_model_len - len(prepared.prompt.token_ids)
        max_tokens = min(max(values.pop("max_tokens", tokens_left), options.min_tokens), tokens_left)
        top_k = values.pop("top_k", 0)
        end_token_ids = [] if options.ignore_eos else [*self._end_token_ids, *prepared.end_token_ids]
        stop_token_ids = {*options.stop_token_ids, *end_token_ids}
        if options.min_tokens and options.allowed_token_ids and stop_token_ids.issuperset(options.allowed_token_ids):
            raise RequestError(
                "allowed_token_ids holds only stop tokens, which min_tokens forbids.", param="allowed_token_ids"
            )
        # A thinking budget turns speculative decoding off, so it is dropped if `max_tokens` would end the answer first.
        thinking = prepared.thinking
        return Sampling(
            seed=secrets.randbits(64) if options.seed is None or options.seed == -1 else options.seed % 2**64,
            max_tokens=max_tokens,
            min_tokens=min(options.min_tokens, max_tokens),
            top_k=top_k if 0 < top_k < limits.vocab_size else 0,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=options.logit_bias,
            stop_token_ids=sorted(token for token in stop_token_ids if token < limits.vocab_size),
            allowed_token_ids=options.allowed_token_ids,
            bad_words_token_ids=prepared.bad_words_token_ids,
            thinking=thinking if thinking and thinking.max_tokens < max_tokens else None,
            grammar=prepared.grammar,
            logprobs=0 if options.logprob_token_ids else request.logprobs,
            logprob_token_ids=options.logprob_token_ids,
            processed_logprobs=self._processed_logprobs,
            prompt_logprobs=options.prompt_logprobs,
            **values,
        )


def _chosen_generation_config(model: ModelFolder, source: str) -> dict[str, Any]:
    if source in ("auto", "vllm"):
        return model.generation_config if source == "auto" else {}
    path = Path(source).expanduser()
    if (config := read_json(path if path.is_file() else path / "generation_config.json")) is None:
        raise StartupError(f"--generation-config {source} is not auto, vllm or a folder with a generation_config.json.")
    return config


def check_against_limits(request: Request, limits: EngineInfo) -> None:
    options = request.sampling
    for param in ("logit_bias", "stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
        check_token_ids(getattr(options, param) or (), limits, param)
    best_tokens = None if options.logprob_token_ids else request.logprobs
    for param, count in ((request.logprobs_param, best_tokens), ("prompt_logprobs", options.prompt_logprobs)):
        if count is not None and count > limits.max_logprobs:
            raise RequestError(f"{param} may be at most {limits.max_logprobs} (--max-logprobs).", param=param)


def check_token_ids(token_ids: Iterable[int], limits: EngineInfo, param: str) -> None:
    """`TokenId` has already ruled out negative ones."""
    if (largest := max(token_ids, default=0)) >= limits.vocab_size:
        raise RequestError(
            f"{param} holds the token id {largest}, but this model's ids run from 0 to {limits.vocab_size - 1}.",
            param=param,
        )
