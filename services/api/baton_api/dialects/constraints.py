"""The request fields that constrain an answer: OpenAI's `response_format`, and vLLM's and llama.cpp's own."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from baton_api.dialects.conversation import json_text
from baton_api.generation.request import SamplingOptions
from baton_shared.errors import RequestError
from baton_shared.messages.preprocess import Constraint

Schema: TypeAlias = dict[str, Any] | str

ANY_OBJECT = {"type": "object"}


class NamedSchema(Struct):
    NO_EFFECT: ClassVar[set[str]] = {"name", "description", "strict"}  # A schema is enforced, strict or not.

    schema: dict[str, Any]


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag", "json", "regex"]  # The last two are TGI's.
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put the schema
    value: Schema | None = None  # where TGI's clients put the schema or the regular expression
    # A structural tag has `format`, or in its older form the other two.
    format: dict[str, Any] | None = None
    structures: list[Any] = []
    triggers: list[str] = []

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "structural_tag":
            tag = {"format": self.format, "structures": self.structures, "triggers": self.triggers}
            return Constraint("structural_tag", json_text(tag), "response_format")
        if self.type != "regex":
            return Constraint("json_schema", json_text(self._schema()), "response_format")
        if not isinstance(self.value, str):
            raise RequestError("response_format.value must be a regular expression.", param="response_format.value")
        return Constraint("regex", self.value, "response_format")

    def _schema(self) -> Schema:
        if self.value is not None:
            wrapped = self.type == "json_schema" and isinstance(self.value, dict) and self.value.get("schema")
            return wrapped or self.value
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None and self.type == "json_schema":
            raise RequestError("response_format.json_schema is required.", param="response_format.json_schema")
        return ANY_OBJECT if schema is None else schema


class StructuredOutputs(Struct):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "whitespace_pattern": [],
        "disable_additional_properties": [False],
    }
    NO_EFFECT: ClassVar[set[str]] = {"disable_fallback"}

    json: Schema | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Schema | None = None
    disable_any_whitespace: bool = False


class ConstraintFields(SamplingOptions, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    grammar: str | None = None

    def constraint(self) -> Constraint | None:
        given = list(self.constraints())
        if len(given) > 1:
            raise RequestError(f"Send {given[0].where} or {given[1].where}, not both.", param=given[1].where)
        is_compact = self.structured_outputs is not None and self.structured_outputs.disable_any_whitespace
        return replace(given[0], any_whitespace=not is_compact) if given else None

    def constraints(self) -> Iterator[Constraint]:
        """One for each field that asks for one. A dialect that has a field of its own extends this."""
        if self.response_format and (constraint := self.response_format.constraint()):
            yield constraint
        outputs = self.structured_outputs or StructuredOutputs()
        fields: list[tuple[str, Any, Any]] = [
            ("structured_outputs.json", "json_schema", outputs.json),
            ("structured_outputs.json_object", "json_schema", ANY_OBJECT if outputs.json_object else None),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "choice", outputs.choice),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
            ("structured_outputs.structural_tag", "structural_tag", outputs.structural_tag),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("json_schema", "json_schema", self.json_schema),
            ("grammar", "grammar", self.grammar or None),  # llama.cpp's clients send "" for none.
        ]
        yield from (Constraint(kind, json_text(value), where) for where, kind, value in fields if value is not None)
