"""The one proof that a folder is shared."""

import asyncio

from muster.agent.transfer.tree import places
from muster.transfer.files.sharing import shared_with_controller, shared_with_first
from muster.transfer.this_machine import this_machine


def test_the_proof_leaves_the_folder_as_it_was(tmp_path):
    async def ask():
        async with this_machine() as one, this_machine() as other:
            assert await shared_with_controller([one, other], tmp_path) == ["own", "own"]
            assert await shared_with_first([one, other], f"{tmp_path}/new", 60) == [one, other]

    before = tmp_path.stat().st_mtime_ns
    asyncio.run(ask())
    assert not list(tmp_path.iterdir()) and tmp_path.stat().st_mtime_ns == before


def test_a_mark_shows_only_in_its_own_folder_also_to_one_who_cannot_write(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    places.mark(str(tmp_path), "token", there=True)
    assert places.sees(f"{tmp_path}/other", "token") == places.sees(str(tmp_path), "x") == "none"
    monkeypatch.setattr(places.os, "getuid", lambda: -1)
    assert places.sees(str(tmp_path), "token") == "writable"
    monkeypatch.setattr(places.os, "access", lambda *_: False)
    assert places.sees(str(tmp_path), "token") == "read-only"
