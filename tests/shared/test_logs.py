"""A record is one line, whatever its text holds, and `--log-level` chooses which are written."""

import json
import subprocess
import sys

PROGRAM = """
import logging, sys
from baton_shared.logs import set_up_logs
from baton_shared.settings.logs import LogSettings

set_up_logs("api", LogSettings(log_level=sys.argv[1], log_format=sys.argv[2]))
logging.getLogger("some_library").info("a URL that a user sent")
logging.getLogger("baton_api.server").info("detail")
logging.getLogger("baton_api.server").warning("%s", "one\\ntwo\\x1b[2J", extra={"fields": {"count": 3}})
"""


def lines(level, kind):
    command = [sys.executable, "-c", PROGRAM, level, kind]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()


def test_text_logs_spell_out_control_characters_and_leave_out_what_libraries_say():
    assert [line.partition(" api: ")[2] for line in lines("debug", "text")] == ["detail", r"one\ntwo\x1b[2J"]


def test_json_logs_hold_the_fields_and_keep_to_the_level():
    (entry,) = map(json.loads, lines("warning", "json"))
    assert (entry["level"], entry["message"], entry["count"]) == ("warning", "one\ntwo\x1b[2J", 3)
