"""Turns a conversation into ids: through a Jinja template, or in the encoding of mistral-common."""
