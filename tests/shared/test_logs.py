"""A record is one line, `--log-level` chooses which are written, and a log that is stuck holds nothing up."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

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


FLOOD = """
import logging, os, sys
from baton_shared import lossy_output
from baton_shared.logs import set_up_logs
from baton_shared.settings.logs import LogSettings

lossy_output.FLUSH_SECONDS = float(sys.argv[1])
lossy_output.protect("stderr")
set_up_logs("api", LogSettings())
for number in range(10_000):
    logging.getLogger("baton_api.server").info("line %d of the flood", number)
print("what a library prints", file=sys.stderr)
lossy_output.flush()
print(lossy_output.dropped_lines(), flush=True)
if sys.stdin.readline():
    lossy_output.flush()
else:
    raise RuntimeError("a crash")
"""


def flood(stderr, flush_seconds=1):
    pipe = subprocess.PIPE
    command = [sys.executable, "-c", FLOOD, str(flush_seconds)]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, text=True)


def test_lines_that_a_stuck_pipe_has_no_room_for_are_dropped_and_counted_once_it_is_read():
    with flood(subprocess.PIPE) as process:
        dropped = int(process.stdout.readline())
        *written, notice = process.communicate("go on\n")[1].splitlines()
    assert dropped and len(written) + dropped == 10_001 and f"Dropped {dropped} lines" in notice


def test_a_crash_ends_the_process_although_nobody_reads_its_traceback():
    with flood(subprocess.PIPE) as process:
        process.stdin.close()
        assert process.wait(60) == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_lines_that_cannot_be_written_are_counted():
    with Path("/dev/full").open("wb") as full, flood(full, flush_seconds=60) as process:
        assert process.communicate("go on\n")[0] == "10001\n" and process.returncode == 0
