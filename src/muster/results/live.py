"""How far a job has come, from a few lines of its output."""

from __future__ import annotations

from dataclasses import dataclass

from muster.results import steplog


@dataclass(frozen=True)
class Progress:
    step: int | None = None  # Hugging Face's lines have none, nor has a table of message sizes
    total: int | None = None
    loss: float | None = None
    size_bytes: int | None = None


def progress(text: str) -> Progress | None:
    """The last step in `text`, in any known format. None if it has none."""
    for record in reversed(list(steplog.records(text))):
        step, loss = record["step"], record.get("loss")
        if isinstance(step, float):
            return Progress(int(step), loss=loss if isinstance(loss, float) else None)
    return None
