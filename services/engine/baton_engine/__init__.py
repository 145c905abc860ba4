"""The engine service: scheduler, KV cache, models, kernels and sampler."""
