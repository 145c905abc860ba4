"""The parser that reads tool calls and reasoning out of an answer, in any format of `markup_formats.py`.

Detok parses answers. Preprocess parses a sample call that the chat template renders, to recognise the model's format.
"""
