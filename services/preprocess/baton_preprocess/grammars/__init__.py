"""Turns schemas and other constraints into grammars for llguidance, which the engine follows token by token."""
