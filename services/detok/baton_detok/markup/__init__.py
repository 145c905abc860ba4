"""Splits an answer into reasoning, content and tool calls as it arrives.

The parser is a state machine that takes one character at a time, so its result cannot depend on how the text was split.
"""
