"""The fallback: a decoder that Baton has no family for, run by transformers' code on Baton's kernels and KV cache.

`modules` says which parts of transformers' model are replaced, `trace` finds out whether the model is still right
without them, and `model` serves it. Only `spec` can be imported without importing transformers.
"""
