"""Loads a checkpoint into the decoder, or says why it cannot."""

from baton_engine.loading.load import LoadOptions, checkpoint_dtype, load_model

__all__ = ["LoadOptions", "checkpoint_dtype", "load_model"]
