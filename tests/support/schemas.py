"""Twenty JSON schemas that between them use every keyword that Baton enforces."""

TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, **bounds):
    return {"type": "array", "items": items} | bounds


SCHEMAS = {
    "flat": record(name=TEXT, age=WHOLE, member=FLAG),
    "optional": record(a=FLAG, b=TEXT, c=WHOLE) | {"required": ["b"]},
    "nested": record(order=record(lines=array(record(item=TEXT, count=WHOLE), maxItems=3))),
    "enum": record(size={"enum": ["S", "M", 3, None, "größer 🦊"]}),
    "const": record(kind={"const": {"a": [1, 'say "hi"\n']}}),
    "whole bounds": record(n=WHOLE | {"minimum": -40, "exclusiveMaximum": 125}),
    "number bounds": record(x={"type": "number", "exclusiveMinimum": 0.5, "maximum": 99.5}),
    "multiple": record(n=WHOLE | {"multipleOf": 7, "minimum": 0, "maximum": 10_000}),
    "lengths": record(code=TEXT | {"minLength": 3, "maxLength": 6}),
    "pattern": record(plate=TEXT | {"pattern": "^[A-Z]{2}-[0-9]{3,4}$"}),
    "formats": record(**{name: TEXT | {"format": name} for name in ("uuid", "ipv4", "time")}),
    "counted": array(FLAG, minItems=2, maxItems=5),
    "tuple": {"type": "array", "prefixItems": [TEXT, WHOLE, FLAG], "items": False, "minItems": 3},
    "nullable": record(note={"type": ["string", "null"]}),
    "any of": record(value={"anyOf": [WHOLE, record(text=TEXT), array(FLAG, maxItems=2)]}),
    "one of": {"oneOf": [record(kind={"const": "cat"}, lives=WHOLE), record(kind={"const": "dog"}, good=FLAG)]},
    "all of": record(n={"allOf": [WHOLE, {"minimum": 10}, {"maximum": 20}]}),
    "recursive": {
        "$ref": "#/$defs/link",
        "$defs": {"link": record(flag=FLAG, next={"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]})},
    },
    "map": {"type": "object", "additionalProperties": FLAG, "minProperties": 1, "maxProperties": 3},
    "key pattern": {"type": "object", "patternProperties": {"^x[0-9]$": WHOLE}, "additionalProperties": False},
}
