"""An archive that `docker save` or `podman save` wrote."""

from __future__ import annotations

import hashlib
import json
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from muster.agent.transfer.relay.packets import EVERYONE, PIECE, Source
from muster.core.errors import InputError
from muster.transfer.files.listing import check_source
from muster.transfer.images.engine import Image, content_of

_LARGEST_NOTE = 4 << 20
_ZSTD = b"\x28\xb5\x2f\xfd"
_OCI_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class Archive(Source):
    """`images` has each image by its tag, or by its id where it has none. Raises InputError."""

    def __init__(self, path: Path) -> None:
        check_source(path)
        self.path = path
        try:
            self.images = dict(_images(*_notes(path)))
        except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise _unreadable(path, error) from None
        except (KeyError, IndexError, ValueError, TypeError, AttributeError):
            self.images = {}
        if not self.images:
            raise InputError(
                f"{path} holds no whole image. Write it with `docker save` (not `docker export`)."
            )

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        """Unpacked, since not every engine takes every compression. The relay has its own."""
        with tarfile.open(self.path) as archive:
            file = archive.fileobj
            file.seek(0)
            for piece in iter(lambda: file.read(PIECE), b""):
                yield EVERYONE, piece


def _notes(path: Path) -> tuple[dict[str, bytes], int]:
    """The JSON files and the unpacked size, read in one pass since it may be compressed."""
    notes = {}
    with tarfile.open(path) as archive:
        for member in archive:
            file = archive.extractfile(member) if member.isfile() else None
            if file and member.size <= _LARGEST_NOTE:
                data = file.read()
                if data.lstrip()[:1] in (b"{", b"["):
                    notes[posixpath.normpath(member.name)] = data
        while archive.fileobj.read(PIECE):  # a compressed file has its checksum at the very end
            pass
        return notes, archive.fileobj.tell()


def _images(notes: dict[str, bytes], size: int) -> Iterator[tuple[str, Image]]:
    def blob(descriptor: dict[str, Any]) -> bytes:
        return notes["blobs/" + descriptor["digest"].replace(":", "/")]

    if "manifest.json" in notes:
        entries = json.loads(notes["manifest.json"])
        found = [(notes[posixpath.normpath(e["Config"])], e.get("RepoTags")) for e in entries]
    else:
        found = []
        for entry in json.loads(notes["index.json"])["manifests"]:
            names = [(entry.get("annotations") or {}).get(key, "") for key in _OCI_NAMES]
            tags = [name for name in names if ":" in name][:1]
            found.append((blob(json.loads(blob(entry))["config"]), tags))
    for text, tags in found:
        config = json.loads(text)
        content = content_of(config["rootfs"].get("diff_ids"), config.get("config"))
        image = Image(f"sha256:{hashlib.sha256(text).hexdigest()}", size, content)
        for tag in tags or [image.id]:
            yield tag.removeprefix("localhost/"), image


def _unreadable(path: Path, error: Exception) -> InputError:
    if path.is_dir():
        return InputError(f"{path} is a folder. To build an image, use `muster image build`.")
    with path.open("rb") as file:
        if file.read(len(_ZSTD)) == _ZSTD:
            return InputError(f"{path} is compressed with zstd. Unpack it first, with `zstd -d`.")
    why = "it is no tar file" if "could not be opened" in str(error) else str(error)
    return InputError(f"cannot read the image archive {path}: {why}. Save it again.")
