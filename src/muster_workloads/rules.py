"""Refusing sizes that do not divide, with the nearest values that work."""

from __future__ import annotations


class ShapeError(ValueError):
    """The sizes break a rule. The message names it."""


def must_divide(
    name: str, value: int, by_name: str, by: int, *, only_value: bool = False, note: str = ""
) -> None:
    """`only_value` is for a divisor that is no single setting, and so gets no suggestion."""
    if value % by == 0:
        return
    below = value // by * by
    advice = f"{name} {below} or {below + by}" if below else f"{name} {by}"
    if not only_value:
        lower = next(n for n in range(min(by, value), 0, -1) if value % n == 0)
        higher = next((n for n in range(by, value + 1) if value % n == 0), None)
        advice += f", or {by_name} {lower}" + (f" or {higher}" if higher else "")
    raise ShapeError(f"{name} ({value}) must divide by {by_name} ({by}){note}. Try {advice}.")
