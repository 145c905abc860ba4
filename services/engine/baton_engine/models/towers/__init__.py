"""The vision and audio towers. Their layers are transformers' own; each file here feeds one and reads its output."""
