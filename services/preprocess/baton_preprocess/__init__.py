"""The preprocess service: chat templates, tokenizing, and fetching and decoding media."""
