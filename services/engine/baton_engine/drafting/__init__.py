"""Speculative decoding with a draft model. The scheduler verifies its tokens as it does those of prompt lookup."""
