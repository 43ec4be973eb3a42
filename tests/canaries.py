"""Made-up secrets. Each part of each has CANARY in it, so one search finds any form of them."""

import re

TOKEN = "tok-CANARY-41d8cd98"
AWKWARD = "a\\CANARY'1\"$x CANARY/2%\nCANARY-é3"


def assert_hidden(project, *commands):
    """Only the job's logs have them, and only their owner can read those."""
    files = [path for path in project.out.rglob("*") if path.is_file()]
    logs = [path for path in files if re.fullmatch(r"(rank|launcher)-\d+\.log", path.name)]
    assert {path.stat().st_mode & 0o777 for path in logs} == {0o600}
    assert [path for path in files if path not in logs and b"CANARY" in path.read_bytes()] == []
    for done in commands:
        assert "CANARY" not in done.text
