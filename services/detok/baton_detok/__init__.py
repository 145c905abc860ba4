"""The detok service: token ids to text, stop strings, tool calls and reasoning."""
