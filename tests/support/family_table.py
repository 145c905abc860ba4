"""Writes the table of families in docs/reference/models.md from the code and the tests.

python -m tests.support.family_table
"""

import re
from collections import defaultdict
from pathlib import Path

from baton_engine.models.families import FAMILIES
from baton_preprocess.media.processors import PROCESSORS
from tests.support.encoder_checkpoints import REAL_ENCODERS
from tests.support.families import REAL_MODELS
from tests.support.family_checkpoints import CONFIGS

PAGE = Path(__file__).parents[2] / "docs/reference/models.md"
HEADER = "| Family | `model_type` | Reads | Checked on |\n"


def table():
    types_by_title = defaultdict(list)
    for model_type, family in FAMILIES.items():
        types_by_title[family.title].append(model_type)
    rows = [HEADER, "|---|---|---|---|\n"]
    for title, types in types_by_title.items():
        real = [name for each in types if (name := (REAL_MODELS | REAL_ENCODERS).get(each))]
        checked = " and ".join([*real, "random weights"])
        rows.append(f"| {title} | {', '.join(f'`{each}`' for each in types)} | {_reads(types)} | {checked} |\n")
    return "".join(rows)


def _reads(types):
    kinds = {PROCESSORS[each].kind for each in types if each in PROCESSORS}
    if kinds:
        return "text, " + ", ".join({"image": "pictures", "audio": "audio"}[kind] for kind in sorted(kinds))
    return "text (no tower)" if any("vision_config" in CONFIGS.get(each, {}) for each in types) else "text"


def updated_page():
    page, replaced = re.subn(re.escape(HEADER) + r"(\|.*\n)*", lambda _: table(), PAGE.read_text())
    assert replaced == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(updated_page())
