"""The vision and audio towers. Their structure is transformers' own; a family's file feeds one and reads its output."""
