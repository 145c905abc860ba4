"""A schema's grammar allows what the schema means, and nothing that it forbids."""

import datetime
import json
import random
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
import pytest
from jsonschema import Draft202012Validator as Validator
from pydantic import BaseModel, Field, TypeAdapter, create_model

from baton_preprocess.grammars import checks
from baton_shared.errors import RequestError
from baton_shared.markup_formats import to_json
from baton_shared.messages.preprocess import Constraint, Text
from tests.support.answers import Model, marker_folder
from tests.support.schemas import FLAG, SCHEMAS, TEXT, WHOLE, array, record
from tests.support.tokenizer_folders import smollm_path

INT64, FLOAT64 = 2**63, 1.7976931348623157e308


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(marker_folder(tmp_path_factory.mktemp("tokenizer"), "special tokens"))


def prepare(model, given, kind="json_schema", **options):
    text = given if isinstance(given, str) else json.dumps(given)
    return model.prepare(Text("a"), constraint=Constraint(kind, text, "field", **options))


def check_random_answers(model, schema, count, rng):
    prepared = prepare(model, schema)
    for _ in range(count):
        Validator(schema).validate(json.loads(model.random_answer(prepared, rng)[1], parse_float=finite))


def finite(text):
    return max(-FLOAT64, min(float(text), FLOAT64))


def listing(**properties):
    return {"type": "object", "properties": properties}


def tagged(name, value):
    return record(**{name: value})


LINES = listing(end_line=WHOLE, path=TEXT, start_line=WHOLE) | {"required": ["path"]}
NUMBERED = listing(**{f"p{index}": WHOLE for index in range(600)})
EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"
# A schema, the values that its grammar allows, and those that it does not.
CASES = {
    "optional properties in any order": (
        LINES,
        [{"path": "a", "start_line": 1, "end_line": 2}, {"start_line": 1, "end_line": 2, "path": "a"}, {"path": "a"}],
        [{"start_line": 1}, {}, '{"path": "a", "end_line": 1, "end_line": 1}', '{"path": "a",}'],
    ),
    "required properties in the schema's order": (
        listing(why=TEXT, more=FLAG, so=FLAG) | {"required": ["so", "why"]},
        [{"more": True, "why": "", "so": True}],
        [{"so": True, "why": ""}],
    ),
    "600 optional properties": (NUMBERED, [{"p599": 1, "p0": 2, "p300": 3}, {}], [{"p600": 1}]),
    "listed properties and no others": (listing(legs=WHOLE), [{"legs": 4}, {}], [{"legs": 4, "tail": 1}, {"tail": 1}]),
    "others in so many words": (
        record(legs=WHOLE) | {"additionalProperties": True},
        [{"leg": "a", "legs": 4, "legs2": [{}]}],
        [{"legs": "four"}, '{"legs": 4, "legs": "four"}'],
    ),
    "no listed properties": ({"type": "object", "required": ["a"]}, [{"b": 1, "a": None}], [{"b": 1}]),
    "properties in several parts": (
        {"allOf": [listing(a=FLAG), {"required": ["b"]} | listing(b=FLAG)], "unevaluatedProperties": False},
        [{"a": True, "b": True}],
        [{"a": True}, {"b": True, "c": 1}],
    ),
    "nullable": (WHOLE | {"nullable": True}, [None, 1], ["1.5"]),
    "nullable, with a reference": (
        array({"allOf": [{"$ref": "#/$defs/a"}], "nullable": True}) | {"$defs": {"a": {"enum": ["a"]}}},
        [[None, "a"]],
        [["b"]],
    ),
    "a property named like a keyword": (record(nullable=FLAG, type=FLAG), [{"nullable": True, "type": True}], [None]),
    "a record": ({"type": "object", "propertyNames": TEXT, "additionalProperties": FLAG}, [{"é": True}], [{"a": 1}]),
    "keys from an enum": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": FLAG, "minProperties": 1},
        [{"b": True, "a": True}],
        [{"c": True}, {}],
    ),
    "keys with a pattern and others": (
        listing(x1={"minimum": 5}) | {"patternProperties": {"^x": WHOLE}, "additionalProperties": FLAG},
        [{"xa": 1, "a": True, "x1": 5}],
        [{"xa": True}, {"a": 1}, {"x1": 4}, {"x1": "a"}],
    ),
    "a counted object": (
        listing(a=FLAG, b=FLAG, c=FLAG) | {"required": ["c"], "maxProperties": 2},
        [{"b": True, "c": True}],
        [{"a": True, "b": True, "c": True}],
    ),
    "a set of few values": (
        array({"enum": ["a", "b", 1]}, uniqueItems=True, maxItems=2),
        [[1, "a"], []],
        [["a", "a"], ["a", "b", 1]],
    ),
    "a set of strings": (array(TEXT, uniqueItems=True), [["b", "a"]], [[1]]),
    "int64": (
        WHOLE | {"minimum": -INT64, "maximum": INT64 - 1},
        [1_800_000_000_000_000_001, -(10**18)],
        [INT64, -INT64 - 1],
    ),
    "uint8 by its format": (WHOLE | {"format": "uint8", "minimum": 0.0}, [255], [256]),
    "float64": ({"type": "number", "minimum": -FLOAT64, "maximum": FLOAT64}, [6.02e23, -1e-9, 0.5], ["1e309"]),
    "draft 4": (
        array([WHOLE | {"minimum": 0, "exclusiveMinimum": True}], additionalItems=False, minItems=1.0),
        [[1]],
        [[0], [1, 1], []],
    ),
    "never": (listing(a={"not": {}}, b={"anyOf": [{"not": {}}, FLAG]}), [{"b": True}], [{"a": 1}]),
    "a format that is only a note": (TEXT | {"format": "file-path", "maxLength": 3}, ['"a/b"'], ['"a/bc"']),
    "an address of either kind": (
        array(TEXT | {"format": "ipvanyaddress"}),
        [["10.0.0.1", "::", "::1", "fe80::", "2001:db8::8:1", "1:2:3:4:5:6::8", "1:2:3:4:5:6:7:8"]],
        [["a:b"], ["1:2:3:4:5:6:7:8:9"], ["1:2:3:4::5:6:7:8"], ["1::2::3"], ["10.0.0.256"]],
    ),
    "base64": (array(TEXT | {"format": "base64"}), [["", "a/+0", "YQ==", "YWJjZGU="]], [["km"], ["YQ="], ["a'bc"]]),
    "no leap second": (
        array({"anyOf": [TEXT | {"format": "time"}, TEXT | {"format": "date-time"}]}),
        [["23:59:59Z", "2024-02-29T23:59:59.5+01:00"]],
        [["21:02:60Z"], ["2024-02-29T21:02:60Z"], ["2024-13-01T21:02:00Z"], ["21:02:00 at night"]],
    ),
    "look-aheads": (TEXT | {"format": "email", "pattern": EMAIL}, ['"a.b@c"'], ['".a@c"', '"a..b@c"']),
    "look-aheads in groups": (TEXT | {"pattern": DURATION}, ['"P1W"', '"P1DT2M"'], ['"P"', '"P1DT"', '"P1Wa"']),
    "JavaScript's brackets": (
        TEXT | {"pattern": r"^{[^[\]]{2}}[^]\p{Lu}[[:digit:]][a-c&&[^b]]$"},
        ['"{ab}]É1c"'],
        ['"{a[}]É1c"', '"{a}]É1c"', '"{ab}]É1b"'],
    ),
    "those after a look-ahead": (TEXT | {"pattern": r"^(?!.*b){[a-c[]+}$"}, ['"{a[}"'], ['"{b}"', '"a"']),
    "a Rust enum": (
        {"oneOf": [{"enum": ["Unit"]}, tagged("A", FLAG), tagged("B", FLAG)]},
        ['"Unit"', {"B": True}],
        [{"A": True, "B": True}],
    ),
    "an anchor": (array({"$ref": "#a"}) | {"$defs": {"x": FLAG | {"$anchor": "a"}}}, [[True]], [[1]]),
    "white space": (record(a=array(WHOLE)), ['{\n  "a" : [ 1 ,2 ]\n}', '{"a":[ ]}'], ['{"a":  []}', '{"a":[  ]}']),
}


@pytest.mark.parametrize(("schema", "allowed", "refused"), CASES.values(), ids=CASES)
def test_a_grammar_allows_what_its_schema_means(model, schema, allowed, refused):
    prepared = prepare(model, schema)
    allowed, refused = ([each if isinstance(each, str) else to_json(each) for each in it] for it in (allowed, refused))
    assert [model.answer(prepared, text) for text in allowed] == [("", text, []) for text in allowed]
    assert [model.answer(prepared, text) for text in refused] == [None] * len(refused)


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_random_answers_validate(model, schema):
    check_random_answers(model, schema, 3, random.Random(0))


def test_white_space_can_be_turned_off(model):
    prepared = prepare(model, record(a=array(TEXT), b={"const": [1, 2]}), any_whitespace=False)
    assert model.answer(prepared, '{"a":[" ",""],"b":[1,2]}')
    assert not any(model.answer(prepared, text) for text in ('{"a": [],"b":[1,2]}', '{"a":[],"b":[1, 2]}'))


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Level(IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    left: "Tree | None" = None


FEW_VALUES = [bool, Colour, Level, Literal["a", 1, None], pydantic.conint(gt=0, le=5)]
MANY_VALUES = [UUID, pydantic.UUID4, pydantic.conint(ge=-INT64, lt=INT64), pydantic.constr(min_length=12)]
KEYS = [str, int, Colour, Literal["a", "b"], UUID, pydantic.constr(pattern="^x[a-z]*$", max_length=4), datetime.date]
LEAVES = [
    *FEW_VALUES,
    *MANY_VALUES,
    *(str, bytes, int, float, Decimal, None, Any, Path, IPv4Address, Tree),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(pydantic.AnyUrl, pydantic.SecretStr, pydantic.Base64Bytes, pydantic.IPvAnyAddress, pydantic.IPvAnyNetwork),
    *(pydantic.PositiveFloat, pydantic.NegativeInt, pydantic.Json[int], pydantic.ByteSize, pydantic.JsonValue),
    pydantic.confloat(ge=-FLOAT64, le=FLOAT64),
    pydantic.conint(multiple_of=3),
    pydantic.condecimal(max_digits=5, decimal_places=2),
    Annotated[Cat | Dog, Field(discriminator="kind")],
]


def random_type(rng, depth):
    def inner():
        return random_type(rng, depth - 1)

    def fields():
        return {name: (inner(), rng.choice([..., None])) for name in "abc"[: rng.randint(0, 3)]}

    shapes = [
        lambda: list[inner()],
        lambda: pydantic.conlist(inner(), min_length=1, max_length=2),
        lambda: set[rng.choice(FEW_VALUES + MANY_VALUES[:2])],
        lambda: frozenset[rng.choice(FEW_VALUES)],
        lambda: tuple[inner(), inner()],
        lambda: dict[rng.choice(KEYS), inner()],
        lambda: Annotated[inner(), "first"] | Annotated[inner(), "second"] | None,
        lambda: create_model("Model", __config__={"extra": rng.choice(["allow", "forbid", "ignore"])}, **fields()),
    ]
    return rng.choice(shapes)() if depth else rng.choice(LEAVES)


def test_each_of_pydantics_own_types_is_accepted_and_its_answers_validate(model):
    rng = random.Random(0)
    for leaf in [*LEAVES, *(dict[key, bool] for key in KEYS)]:
        check_random_answers(model, TypeAdapter(leaf).json_schema(), 1, rng)


def test_pydantic_itself_reads_the_answers_for_its_formats(model):
    rng, dates = random.Random(0), (datetime.date, datetime.time, datetime.datetime)
    for leaf in (*dates, pydantic.UUID4, IPv4Address, pydantic.IPvAnyAddress, pydantic.Base64Bytes):
        adapter = TypeAdapter(leaf)
        prepared = prepare(model, adapter.json_schema())
        for _ in range(10):
            adapter.validate_json(model.random_answer(prepared, rng)[1])


@pytest.mark.parametrize("count", [15, pytest.param(150, marks=pytest.mark.full)])
def test_nested_pydantic_types_are_accepted_and_their_answers_validate(model, count):
    rng = random.Random(count)
    for _ in range(count):
        mode = rng.choice(["validation", "serialization"])
        check_random_answers(model, TypeAdapter(random_type(rng, rng.randint(1, 3))).json_schema(mode=mode), 2, rng)


def chain(length, link):
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): FLAG}}


def test_the_longest_chain_of_references_that_is_taken_compiles(model):
    assert model.answer(prepare(model, chain(290, lambda link: listing(a=link, b=FLAG))), '{"a": {"b": true}}')
    assert model.answer(prepare(model, chain(370, array)), "[[], [[]]]")


def test_a_schemas_size_is_counted_in_its_own_characters(model):
    assert prepare(model, json.dumps(FLAG | {"description": "模" * 200_000}, ensure_ascii=False)).grammar


BAD_CONSTRAINTS = [
    ("json_schema", {"type": "array", "contains": FLAG, "x-guidance": {"lenient": True}}, "contains"),
    ("json_schema", {"type": "colour"}, "not a valid schema"),
    ("json_schema", {"$ref": "other.json"}, r"\$ref"),
    ("json_schema", {"minimum": 2, "maximum": 1, "type": "integer"}, "minimum"),
    ("json_schema", TEXT | {"pattern": "(?<=a)b"}, "pattern.*look-around"),
    ("json_schema", TEXT | {"pattern": "((?=a)a)+"}, "pattern.*group that repeats"),
    ("json_schema", TEXT | {"pattern": "[" * 100_000}, "pattern"),
    ("json_schema", {"oneOf": [WHOLE, {"type": "number"}]}, "may overlap"),
    ("json_schema", record(a=False), "No value fits"),
    ("json_schema", "{", "not JSON"),
    ("json_schema", "[]", "must be an object"),
    ("json_schema", '{"items": ' * 100 + "{}" + "}" * 100, "nested"),
    ("json_schema", "[" * 100_000, "nested"),
    ("json_schema", chain(3000, array), "too many different"),
    ("json_schema", listing(**{f"p{index}": WHOLE for index in range(2000)}), "optional properties in one place"),
    ("json_schema", {"allOf": [{"anyOf": [{}] * 30}] * 4}, "too many alternatives"),
    ("regex", "(?=a)", "look-around"),
    ("regex", "a" * 300_000, "at most"),
    ("choice", "[]", "at least one"),
    ("grammar", "root := 1", "neither Lark"),
    ("grammar", "start: missing", "missing"),
    ("grammar", "start: <|nothing|>", "nothing"),
    ("grammar", "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(9000)), "rules and groups"),
    ("structural_tag", {"format": {"type": "other"}}, "not a structural tag"),
    ("structural_tag", {"structures": [{"begin": "a", "schema": {}, "end": "b"}], "triggers": ["b"]}, "triggers"),
]


@pytest.mark.parametrize(("kind", "given", "reason"), BAD_CONSTRAINTS, ids=[row[2] for row in BAD_CONSTRAINTS])
def test_a_bad_constraint_is_refused_with_its_reason(model, kind, given, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        prepare(model, given, kind)
    assert (refusal.value.status, refusal.value.param) == (400, "field")


def test_a_grammar_that_is_too_slow_to_try_is_left_to_the_engine(monkeypatch):
    monkeypatch.setattr(checks, "TRIAL_SECONDS", 0.01)
    assert prepare(Model(smollm_path()), "start: e\ne: e e | /[a-z ]/", "grammar").grammar


def test_a_constraint_that_would_fail_in_mid_answer_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(checks, "TRIAL_SECONDS", 60)  # This machine may be slow.
    model, words = Model(smollm_path()), r"(\w+\s?){1,200}\."
    lines = TEXT | {"pattern": r"^(.{1,50}\n?){1,200}$"}
    for kind, given in [("regex", words), ("grammar", f"start: /{words}/"), ("json_schema", lines)]:
        with pytest.raises(RequestError, match="too many ways") as refusal:
            prepare(model, given, kind)
        assert refusal.value.param == "field"
    assert prepare(model, r"([a-z]+ ){1,20}\.", "regex").grammar


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


ANY_TEXT, JSON_FLAG = {"type": "any_text"}, {"type": "json_schema", "json_schema": FLAG}
TAGS = [tag("<f=a>", JSON_FLAG, "</f>"), tag("<f=b>", {"type": "regex", "pattern": "[0-9]+"}, "</f>")]
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f="], "tags": TAGS}
STRUCTURAL_TAGS = {
    "the older form": (
        {"structures": [{"begin": "<f=a>", "schema": FLAG, "end": "</f>"}], "triggers": ["<f="]},
        ["", "So <f> <f=a>true</f><f=a>false</f>."],
        ["<f=a>1</f>", "So <f=b>", "<f=a>true"],
    ),
    "one tag at once": (
        {"format": TRIGGERED | {"at_least_one": True, "stop_after_first": True}},
        ["<f=b>12</f>"],
        ["", "So <f=b>1</f>", "<f=b>1</f>."],
    ),
    "a sequence": (
        {"format": {"type": "sequence", "elements": [tag("<t>", ANY_TEXT, "</t>"), ANY_TEXT, TAGS[0], TRIGGERED]}},
        ["<t>Hm</t>So<f=a>true</f> and <f=b>1</f>"],
        ["<t>Hm</t>", "So<f=a>true</f>"],
    ),
    "separated tags or a text": (
        {
            "format": {
                "type": "or",
                "elements": [
                    {"type": "tags_with_separator", "tags": TAGS, "separator": ",", "at_least_one": True},
                    {"type": "const_string", "value": "none"},
                ],
            }
        },
        ["<f=a>true</f>,<f=b>1</f>", "none"],
        ["", "<f=b>1</f><f=b>1</f>"],
    ),
}


@pytest.mark.parametrize(("given", "allowed", "refused"), STRUCTURAL_TAGS.values(), ids=STRUCTURAL_TAGS)
def test_a_structural_tag_constrains_the_parts_that_it_names(model, given, allowed, refused):
    prepared = prepare(model, given, "structural_tag")
    assert [model.answer(prepared, text) for text in allowed] == [("", text, []) for text in allowed]
    assert not any(model.answer(prepared, text) for text in refused)


def test_a_structural_tag_may_name_special_tokens(model):
    prepared = prepare(model, {"format": tag("<|python_tag|>", JSON_FLAG, "<|eom|>")}, "structural_tag")
    assert model.answer(prepared, "<|python_tag|>true<|eom|>") == ("", "true", [])
