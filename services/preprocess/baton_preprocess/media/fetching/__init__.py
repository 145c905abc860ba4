"""Gets the bytes that a part's URL stands for."""
