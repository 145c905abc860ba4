"""Reads a JSON schema: follows its references, and takes its unions apart into branches."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product
from typing import Any
from urllib.parse import unquote

import msgspec

from baton_preprocess.grammars.branch import Branch, Keywords, intersect, own_branches
from baton_preprocess.grammars.checks import MAX_CHAIN, cannot_enforce, check_size, children
from baton_shared.errors import RequestError

# No grammar can enforce these.
REFUSED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems"),
    *("$dynamicRef", "$recursiveRef"),
)
COUNTS = {end + name for end in ("min", "max") for name in ("Length", "Items", "Properties")}  # perhaps written as 3.0
MAX_WORK = 500_000  # branches that are made or compared; unions within `allOf` multiply
MAX_PROOF_DEPTH = 3  # of the properties that are searched for a difference between two options of `oneOf`


class Schema:
    """A `lenient` schema passes over what cannot be enforced. Any other refuses it."""

    def __init__(self, root: Any, where: str, lenient: bool = False) -> None:
        self.root = root
        self.where = where
        self.lenient = lenient
        self._branches: dict[int, tuple[Any, list[Branch]]] = {}  # by id; holding the object keeps that id its own
        self._work = 0

    def check_limits(self) -> None:
        if not isinstance(self.root, dict | bool):
            raise RequestError(f"{self.where}: a JSON schema must be an object.", param=self.where)
        check_size(json.dumps(self.root, ensure_ascii=False, separators=(",", ":")), self.where)
        references = [(depth, each["$ref"]) for depth, each in _objects(self.root) if isinstance(each.get("$ref"), str)]
        if sum({reference: depth for depth, reference in sorted(references)}.values()) > MAX_CHAIN:
            reason = f"It has too many different $ref targets (their depths may add up to {MAX_CHAIN})."
            raise cannot_enforce(self.where, reason)

    def refuse(self, reason: str) -> None:
        """Returns only if the schema is lenient."""
        if not self.lenient:
            raise cannot_enforce(self.where, reason)

    def count_work(self, amount: int) -> None:
        self._work += amount
        if self._work > MAX_WORK:
            raise cannot_enforce(self.where, "Its unions and intersections give too many alternatives.")

    def branches(self, part: Any) -> list[Branch]:
        """The alternatives of one part of the schema. There are none if it allows no value."""
        if id(part) not in self._branches:
            self._branches[id(part)] = part, []  # A part that is directly its own alternative adds nothing to itself.
            try:
                self._branches[id(part)] = part, self._read(part)
            except RecursionError:
                raise cannot_enforce(self.where, "Its chain of $ref is too long.") from None
        return self._branches[id(part)][1]

    def _read(self, part: Any) -> list[Branch]:
        if part is False or (isinstance(part, dict) and part.get("not") in ({}, True)):  # the latter is zod's `never`
            return []
        given = self._keywords(part)
        found = own_branches(given)
        self.count_work(len(found))
        for other in [*([self._resolve(given.ref)] if given.ref else []), *given.all_of]:
            found = self._intersect(found, other)
        if given.any_of is not None:
            found = [branch for option in given.any_of for branch in self._intersect(found, option)]
        if given.one_of is not None:
            found = self._one_of(found, given)
        if given.unevaluated_properties is not None:
            found = [_with_unevaluated(branch, given.unevaluated_properties) for branch in found]
        return [*found, Branch("null")] if given.nullable else found

    def _keywords(self, part: Any) -> Keywords:
        if part is True:
            return Keywords()
        if not isinstance(part, dict):
            self.refuse(f"A schema must be an object, and not {json.dumps(part)[:80]}.")
            return Keywords()
        stated = {key: value for key, value in part.items() if value is not None or key == "const"}
        stated |= {key: int(value) for key, value in stated.items() if isinstance(value, float) and key in COUNTS}
        for keyword in REFUSED:
            if keyword in stated:
                self.refuse(f'The keyword "{keyword}" is not supported.')
        try:
            return msgspec.convert(stated, Keywords)
        except msgspec.ValidationError as error:
            self.refuse(f"It is not a valid schema: {error}.")
        return msgspec.convert({key: value for key, value in stated.items() if _is_valid(key, value)}, Keywords)

    def _intersect(self, found: list[Branch], part: Any) -> list[Branch]:
        others = self.branches(part)
        self.count_work(len(found) * len(others))
        return list(filter(None, (intersect(a, b) for a, b in product(found, others))))

    def _one_of(self, found: list[Branch], given: Keywords) -> list[Branch]:
        """A grammar can only offer alternatives, so no answer written for one option may fit another too."""
        # pydantic leaves the property that tells the options apart out of `required` if it has a default.
        name = given.discriminator.get("propertyName") if isinstance(given.discriminator, dict) else given.discriminator
        if isinstance(name, str):
            found = self._intersect(found, {"required": [name]})
        options = [self._intersect(found, option) for option in given.one_of or ()]
        if not self.lenient and not all(self._excludes(a, b, MAX_PROOF_DEPTH) for a, b in permutations(options, 2)):
            self.refuse('The options of "oneOf" may overlap. Use "anyOf", or give each a required "const" property.')
        return [branch for option in options for branch in option]

    def _excludes(self, written: list[Branch], others: list[Branch], depth: int) -> bool:
        self.count_work(len(written) * len(others))
        return all(self._branch_excludes(a, b, depth) for a, b in product(written, others))

    def _branch_excludes(self, written: Branch, other: Branch, depth: int) -> bool:
        if intersect(written, other) is None:
            return True
        is_closed = written.written_others is False and not written.pattern_properties
        if is_closed and not set(other.required) <= {*written.properties, *written.required}:
            return True
        return depth > 0 and any(
            self._excludes(
                self.branches(written.property_schema(key)), self.branches(other.property_schema(key)), depth - 1
            )
            for key in written.required + other.required
        )

    def _resolve(self, reference: str) -> Any:
        """By a JSON pointer, an `$anchor` or an `$id`."""
        document, _, fragment = unquote(reference).partition("#")
        target = self._find("$id", document) if document else self.root
        if fragment and not fragment.startswith("/"):
            target = self._find("$anchor", fragment) or self._find("$id", "#" + fragment)
        for step in fragment.split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if target is None:
            self.refuse(f"The $ref {reference[:200]!r} names nothing within the schema.")
            return True
        return target

    def _find(self, keyword: str, name: str) -> Any:
        objects = [each for _, each in _objects(self.root)]
        self.count_work(len(objects))
        return next((each for each in objects if each.get(keyword) == name), None)


def _is_valid(keyword: str, value: Any) -> bool:
    try:
        msgspec.convert({keyword: value}, Keywords)
    except msgspec.ValidationError:
        return False
    return True


def _with_unevaluated(branch: Branch, schema: Any) -> Branch:
    """`unevaluatedProperties` is `additionalProperties` for an object whose parts have been merged."""
    is_open = branch.type == "object" and branch.other_properties is None
    return replace(branch, other_properties=schema) if is_open else branch


def _objects(value: Any, depth: int = 1) -> Iterator[tuple[int, dict[str, Any]]]:
    if isinstance(value, dict):
        yield depth, value
    for child in children(value):
        yield from _objects(child, depth + 1)
