"""How models write tool calls and reasoning, and the parser that reads them out of an answer.

Detok parses answers. Preprocess parses a sample call that the chat template renders, to recognise the model's format.
"""
