"""A model's tokenizer, for every service that needs it, with neither torch nor transformers."""
