"""How an engine runs the model."""

from dataclasses import dataclass
from typing import Literal

from baton_shared.settings.declare import setting


@dataclass(frozen=True)
class EngineSettings:
    """Engine"""

    backend: Literal["auto", "reference", "cpu", "triton"] = setting(
        "auto", "Which kernels run the model; auto takes the fastest for the device."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16", "half", "float"] = setting(
        "auto",
        "The type that weights are held in; auto keeps the checkpoint's. On a CPU with AVX-512 BF16, bfloat16 also"
        " rounds the inputs of products, which is faster and less exact.",
    )
    quantization: Literal["int8", "int4", "fp8"] | None = setting(
        None, "Quantize the weights while loading.", flags=("--quantize",)
    )
    max_model_len: int | None = setting(
        None, "The most tokens of prompt and answer; by default, the model's.", minimum=2, flags=("--max-total-tokens",)
    )
    max_num_seqs: int = setting(256, "The most sequences that run at once.", minimum=1, maximum=8192)
    max_num_batched_tokens: int | None = setting(
        None,
        "The most tokens in one step; by default 512 on a CPU and 8192 elsewhere.",
        minimum=1,
        flags=("--max-batch-prefill-tokens",),
    )
    interleaved_prefill_tokens: int | None = setting(
        None,
        "The most prompt tokens in a step that also decodes; by default 128 on a CPU and 2048 elsewhere.",
        minimum=1,
    )
    kv_cache_tokens: int | None = setting(
        None,
        "How many tokens the KV cache holds; by default it follows free memory.",
        minimum=16,
        flags=("--max-batch-total-tokens",),
    )
    max_kv_cache_bytes: int | None = setting(
        None,
        "Without --kv-cache-tokens, the most memory that the KV cache takes. Among several models, each gets a share.",
        minimum=1,
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV cache across prompts that start with the same tokens.")
    speculative_ngram: int = setting(
        0,
        "Speculate up to this many tokens a step, by looking up n-grams in the text so far.",
        minimum=0,
        maximum=16,
        bare="8",
    )
    num_speculative_tokens: int | None = setting(
        None,
        "The most draft tokens in a step: by default 8 with --speculative-model. Without it, n-grams are looked up.",
        minimum=0,
        maximum=16,
    )
    output_interval_ms: int | None = setting(
        None,
        "Tokens made within this time may be sent on together; the first and the last never wait. By default 40 on a"
        " CPU and 0 elsewhere.",
        minimum=0,
        maximum=1000,
    )
    max_logprobs: int = setting(
        20,
        "The most top logprobs that a request may ask for at each token. Above 1024, or -1, counts as 1024.",
        minimum=-1,
        flags=("--max-top-n-tokens",),
    )
    threads: int | None = setting(
        None, "Threads for CPU kernels; by default, the cores that this process may use.", minimum=1, maximum=1024
    )
    local_engines: int = setting(1, "How many engines share this machine's cores and memory.", minimum=1)
