"""A class's name says which class is meant."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = sorted([*ROOT.glob("services/*/baton_*"), ROOT / "shared/baton_shared", *ROOT.glob("cli/baton*")])


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_no_class_name_is_defined_twice_in_one_service(package):
    files = defaultdict(list)
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(file.relative_to(package)))
    assert files and {name: where for name, where in files.items() if len(where) > 1} == {}
