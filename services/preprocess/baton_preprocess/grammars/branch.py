"""One alternative of a JSON schema: a single type with its constraints, and no union or reference left in it."""

import re
from dataclasses import dataclass, field, replace
from math import inf
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import UNSET, Meta, Struct
from msgspec import field as struct_field

TypeName: TypeAlias = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
Count: TypeAlias = Annotated[int, Meta(ge=0)]

EVERY_TYPE: list[TypeName] = ["null", "boolean", "number", "string", "array", "object"]
TYPE_OF: dict[type, TypeName] = {bool: "boolean", str: "string", list: "array", dict: "object", type(None): "null"}
MAX_SIZE = 10_000_000  # of a string, an array or an object; no answer is that long, so a higher bound is none

BUILT_IN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_HEX, _BYTE = "[0-9a-f]", r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_BASE64, _GROUP = "[A-Za-z0-9+/]", f"{_HEX}{{1,4}}"
_IPV4 = rf"{_BYTE}\.{_BYTE}\.{_BYTE}\.{_BYTE}"
# Eight groups, or a "::" in place of at least one of them.
_AT_MOST = ["", *(f"({_GROUP}(:{_GROUP}){{0,{more}}})?" for more in range(7))]
_IPV6 = "|".join([f"({_GROUP}:){{7}}{_GROUP}", *(f"{_AT_MOST[left]}::{_AT_MOST[7 - left]}" for left in range(8))])
# Those of pydantic and schemars that have a simple form. Any other format is an annotation, as JSON Schema has it.
FORMAT_PATTERNS = {
    **{
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
        for version in range(1, 9)
    },
    **dict.fromkeys(["ip", "ipvanyaddress"], f"^({_IPV4}|{_IPV6})$"),
    "base64": f"^({_BASE64}{{4}})*({_BASE64}{{2}}==|{_BASE64}{{3}}=)?$",
    # These two narrow the built-in formats, whose leap second neither Python nor JavaScript can read.
    "time": r"^\d\d:\d\d:[0-5]",
    "date-time": r"^[\d-]{10}.\d\d:\d\d:[0-5]",
    "partial-date-time": r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])T([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?$",
}
INTEGER_FORMAT = re.compile(r"(u?)int(8|16|32|64)?")


class Keywords(Struct, rename="camel"):
    """One object of a schema, in any draft or in OpenAPI's dialect. A field of type `Any` holds a schema."""

    type: TypeName | list[TypeName] | None = None
    enum: list[Any] | None = None
    const: Any = UNSET
    nullable: bool = False
    ref: str | None = struct_field(default=None, name="$ref")
    all_of: list[Any] = []
    any_of: list[Any] | None = None
    one_of: list[Any] | None = None
    discriminator: dict[str, Any] | str = {}
    minimum: int | float = -inf
    maximum: int | float = inf
    exclusive_minimum: bool | int | float = -inf  # in draft 4, whether `minimum` is exclusive
    exclusive_maximum: bool | int | float = inf
    multiple_of: int | float | None = None
    min_length: Count = 0
    max_length: Count = MAX_SIZE
    pattern: str | None = None
    format: str = ""
    items: Any = True  # before draft 2020-12, a list of them meant `prefix_items`
    prefix_items: list[Any] = []
    additional_items: Any = True
    unique_items: bool = False
    min_items: Count = 0
    max_items: Count = MAX_SIZE
    properties: dict[str, Any] = {}
    required: list[str] = []
    pattern_properties: dict[str, Any] = {}
    additional_properties: Any = None
    unevaluated_properties: Any = None
    property_names: Any = True
    min_properties: Count = 0
    max_properties: Count = MAX_SIZE


@dataclass(frozen=True)
class Branch:
    """Each field has its default unless it concerns the branch's type. A field of type `Any` holds a schema."""

    type: TypeName
    values: list[Any] | None = None  # from `enum` and `const`
    min_size: int = 0  # in characters, items or properties
    max_size: float = inf
    minimum: float = -inf
    maximum: float = inf
    exclusive_minimum: float = -inf
    exclusive_maximum: float = inf
    multiples: tuple[float, ...] = ()
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    prefix_items: tuple[Any, ...] = ()
    items: Any = True
    unique: bool = False
    properties: dict[str, Any] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    pattern_properties: dict[str, Any] = field(default_factory=dict)
    other_properties: Any = None  # None if the schema says nothing of them
    property_names: Any = True

    @property
    def written_others(self) -> Any:
        """The schema of unlisted properties in an answer. An object that lists some has no others unless it says so."""
        if self.other_properties is not None:
            return self.other_properties
        return not (self.properties or self.pattern_properties) or self.min_size > len(self.properties) > 0

    def property_schema(self, key: str) -> Any:
        if key in self.properties:
            return self.properties[key]
        return True if self.other_properties is None or self.pattern_properties else self.other_properties

    def item_schema(self, index: int) -> Any:
        return self.prefix_items[index] if index < len(self.prefix_items) else self.items


def own_branches(keywords: Keywords) -> list[Branch]:
    """One for each type that the object allows, leaving aside its references and unions."""
    types = [keywords.type] if isinstance(keywords.type, str) else keywords.type
    values = keywords.enum if keywords.const is UNSET else [keywords.const]
    branches = [_branch(name, keywords) for name in (EVERY_TYPE if types is None else types)]
    if values is not None:
        branches = [replace(each, values=_of_type(values, each.type)) for each in branches]
    return [branch for branch in branches if branch.values != []]


def _branch(name: TypeName, given: Keywords) -> Branch:
    if name in ("integer", "number"):
        return _number(name, given)
    if name == "string":
        patterns = tuple(filter(None, [given.pattern, FORMAT_PATTERNS.get(given.format)]))
        formats = (given.format,) if given.format in BUILT_IN_FORMATS else ()
        return Branch(name, None, given.min_length, _size(given.max_length), patterns=patterns, formats=formats)
    if name == "array":
        prefix, items = given.prefix_items, given.items
        if isinstance(items, list):
            prefix, items = items, given.additional_items
        sized = Branch(name, None, given.min_items, _size(given.max_items))
        return replace(sized, prefix_items=tuple(prefix), items=items, unique=given.unique_items)
    if name == "object":
        return replace(
            Branch(name, None, given.min_properties, _size(given.max_properties)),
            properties=given.properties,
            required=tuple(given.required),
            pattern_properties=given.pattern_properties,
            other_properties=given.additional_properties,
            property_names=given.property_names,
        )
    return Branch(name)


def _number(name: TypeName, given: Keywords) -> Branch:
    minimum, maximum, above, below = given.minimum, given.maximum, given.exclusive_minimum, given.exclusive_maximum
    if isinstance(above, bool):
        above = minimum if above else -inf
    if isinstance(below, bool):
        below = maximum if below else inf
    if width := INTEGER_FORMAT.fullmatch(given.format):
        count = 2 ** int(width[2] or 64)
        lowest = 0 if width[1] else -count // 2
        minimum, maximum = max(minimum, lowest), min(maximum, lowest + count - 1)
    bounded = Branch(name, minimum=minimum, maximum=maximum, exclusive_minimum=above, exclusive_maximum=below)
    return replace(bounded, multiples=() if given.multiple_of is None else (given.multiple_of,))


def _size(bound: int) -> float:
    return bound if bound < MAX_SIZE else inf


def _of_type(values: list[Any], name: TypeName) -> list[Any]:
    if name == "integer":
        return [value for value in _of_type(values, "number") if value % 1 == 0]
    return [value for value in values if TYPE_OF.get(type(value), "number") == name]


def intersect(a: Branch, b: Branch) -> Branch | None:
    """What both allow. None if they have no type or no listed value in common."""
    if a.type != b.type and {a.type, b.type} != {"integer", "number"}:
        return None
    name: TypeName = a.type if a.type == b.type else "integer"
    values = b.values if a.values is None else [each for each in a.values if b.values is None or each in b.values]
    if values is not None and not (values := _of_type(values, name)):
        return None
    others = [each.other_properties for each in (a, b) if each.other_properties is not None]
    return Branch(
        name,
        values,
        min_size=max(a.min_size, b.min_size),
        max_size=min(a.max_size, b.max_size),
        minimum=max(a.minimum, b.minimum),
        maximum=min(a.maximum, b.maximum),
        exclusive_minimum=max(a.exclusive_minimum, b.exclusive_minimum),
        exclusive_maximum=min(a.exclusive_maximum, b.exclusive_maximum),
        multiples=a.multiples + b.multiples,
        patterns=a.patterns + b.patterns,
        formats=a.formats + b.formats,
        prefix_items=tuple(
            all_of(a.item_schema(index), b.item_schema(index))
            for index in range(max(len(a.prefix_items), len(b.prefix_items)))
        ),
        items=all_of(a.items, b.items),
        unique=a.unique or b.unique,
        properties={key: all_of(a.property_schema(key), b.property_schema(key)) for key in a.properties | b.properties},
        required=tuple(dict.fromkeys(a.required + b.required)),
        pattern_properties={
            pattern: all_of(a.pattern_properties.get(pattern, True), b.pattern_properties.get(pattern, True))
            for pattern in a.pattern_properties | b.pattern_properties
        },
        other_properties=all_of(*others) if others else None,
        property_names=all_of(a.property_names, b.property_names),
    )


def all_of(*schemas: Any) -> Any:
    binding = [schema for index, schema in enumerate(schemas) if schema is not True and schema not in schemas[:index]]
    if len(binding) > 1:
        return {"allOf": binding}
    return binding[0] if binding else True
