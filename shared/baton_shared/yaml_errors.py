"""Words a YAML syntax error without quoting the file, which may hold keys."""

import re

import yaml


def describe_yaml_error(error: yaml.YAMLError, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return "it holds a control character"
    # What is wrong may show only at the start of the next line.
    last, lines = error.problem_mark.line + 1, text.split("\n")
    for number in (last, last - 1):
        for character, name in {"\t": "a tab", "\u00a0": "a no-break space"}.items():
            if number and character in lines[number - 1]:
                return f"line {number} has {name}, where YAML allows only spaces"
    problem = re.sub(r" '\w{2,}'", "", error.problem or "")  # The name of an alias may be a key that starts with *.
    return f"{problem}, in line {last}"
