"""The request fields that constrain an answer: OpenAI's `response_format`, and vLLM's two sets of its own."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from baton_api.dialects.json_text import json_text
from baton_api.generation.request import SamplingOptions
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Constraint

Schema: TypeAlias = dict[str, Any] | str

ANY_OBJECT = {"type": "object"}


class NamedSchema(Struct):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # A schema is enforced either way.


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]  # The last two are TGI's.
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put it
    value: Schema | None = None  # where TGI's put it, or a regular expression


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class ConstraintFields(SamplingOptions, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: str | None = None  # There is one, and it enforces the same.

    def constraint(self) -> Constraint | None:
        outputs = self.structured_outputs or StructuredOutputs()
        is_regex = self.response_format is not None and self.response_format.type == "regex"
        fields: list[tuple[str, Any, Any]] = [
            ("response_format", "regex" if is_regex else "json_schema", self._response_form()),
            ("structured_outputs.json", "json_schema", outputs.json),
            ("structured_outputs.json_object", "json_schema", ANY_OBJECT if outputs.json_object else None),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "choice", outputs.choice),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        given = [Constraint(kind, json_text(value), where) for where, kind, value in fields if value is not None]
        if len(given) > 1:
            raise RequestError(f"Send {given[0].where} or {given[1].where}, not both.", param=given[1].where)
        return given[0] if given else None

    def _response_form(self) -> Schema | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "regex" and not isinstance(wanted.value, str):
            raise RequestError("response_format.value must be a regular expression.", param="response_format.value")
        if wanted.value is not None:
            wrapped = wanted.type == "json_schema" and isinstance(wanted.value, dict) and wanted.value.get("schema")
            return wrapped or wanted.value
        schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        if schema is None and wanted.type == "json_schema":
            raise RequestError("response_format.json_schema is required.", param="response_format.json_schema")
        return ANY_OBJECT if schema is None else schema
