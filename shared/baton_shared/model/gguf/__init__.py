"""GGUF, llama.cpp's container: one file holds a model's config, tokenizer, chat template and weights."""
