"""Reads as much of a tool's schema as is needed to write and to parse its arguments in a format other than JSON."""

import json
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = dict[str, Any]

# The keywords that constrain a value. Any other, such as `description`, can be passed over.
KEYWORDS = frozenset(
    {"type", "enum", "const", "nullable", "$ref", "$dynamicRef", "anyOf", "oneOf", "allOf", "not", "if"}
    | {"minLength", "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
    | {"multipleOf", "items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"}
    | {"properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties"}
    | {"maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
)


def keywords(schema: Schema) -> set[str]:
    return schema.keys() & KEYWORDS


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema's alternatives: references are followed, and unions and lists of types are taken apart."""
    found: list[Schema] = []
    pending, followed = [schema], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            found += [] if schema is False else [{}]
        elif keywords(schema) == {"$ref"} and (reference := str(schema["$ref"])):
            pending += [] if reference in followed else [resolve(reference, root)]
            followed.add(reference)
        elif keywords(schema) in ({"anyOf"}, {"oneOf"}):
            options = schema.get("anyOf", schema.get("oneOf"))
            pending += reversed(options) if isinstance(options, list) else []
        elif isinstance(schema.get("type"), list):
            found += [schema | {"type": name} for name in schema["type"]]
        else:
            found.append(schema)
    return [branch for branch in found if listed_values(branch) != []]


def resolve(reference: str, root: Schema) -> Any:
    """What a JSON pointer within the schema names, or None."""
    target: Any = root if reference.partition("/")[0] == "#" else None
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = dict(zip(map(str, range(len(target))), target, strict=True))
        target = target.get(key) if isinstance(target, dict) else None
    return target


def standalone(schema: Any, root: Schema) -> Any:
    """A part of `root` as a schema of its own, which holds just the definitions that it refers to."""
    names: dict[str, str] = {}
    pending: list[str] = []

    def rewrite(value: Any) -> Any:
        if isinstance(value, list):
            return [rewrite(item) for item in value]
        if not isinstance(value, dict):
            return value
        rewritten = {key: rewrite(item) for key, item in value.items()}
        if isinstance(reference := value.get("$ref"), str) and resolve(reference, root) is not None:
            if reference not in names:
                names[reference] = str(len(names))
                pending.append(reference)
            rewritten["$ref"] = f"#/$defs/{names[reference]}"
        return rewritten

    schema, definitions = rewrite(schema), {}
    while pending:
        reference = pending.pop()
        definitions[names[reference]] = rewrite(resolve(reference, root))
    return schema | {"$defs": definitions} if definitions else schema


def listed_values(branch: Schema) -> list[Any] | None:
    """Its `enum` or `const`, without the values that its `type` rules out for a string or for null."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if not isinstance(values, list):
        return None
    kinds: dict[str, type] = {"string": str, "null": type(None)}
    return [value for value in values if isinstance(value, kinds.get(str(branch.get("type")), object))]


def is_string(branch: Schema) -> bool:
    """Whether it allows only strings, and perhaps null."""
    values = listed_values(branch)
    if values is None:
        return branch.get("type") in ("string", "null")
    return all(value is None or isinstance(value, str) for value in values)


def allows_null(branch: Schema) -> bool:
    values = listed_values(branch)
    return branch.get("nullable") is True or (branch.get("type") == "null" if values is None else None in values)


def property_branches(parameters: str | None) -> dict[str, list[Schema]]:
    """The alternatives of each parameter that a tool's schema lists."""
    root = json.loads(parameters or "{}")
    objects = [branch.get("properties") for branch in branches(root, root)]
    return {key: branches(each, root) for listed in objects if isinstance(listed, dict) for key, each in listed.items()}
