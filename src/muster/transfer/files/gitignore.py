"""The patterns of .gitignore files. They must work in a folder that is no repository, and on a
controller that has neither git nor any package."""

from __future__ import annotations

import re
from dataclasses import dataclass

_TOKEN = re.compile(r"\\.|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|\*+|.", re.S)
_IN_BRACKETS = re.compile(r"\[:(\w+):\]|(\\?.)(?:-(\\?.))?", re.S)
_CLASSES = {
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "alnum": "a-zA-Z0-9",
    "upper": "A-Z",
    "lower": "a-z",
    "xdigit": "0-9a-fA-F",
    "blank": r" \t",
    "space": r" \t\n\r",
    "punct": r"!-/:-@\[-`{-~",
}
_NOTHING = "(?!)"


@dataclass(frozen=True)
class Rule:
    pattern: re.Pattern[str]  # for a path from the top folder, or for a name
    anchored: bool
    keeps: bool
    folders_only: bool


def parse(text: str, folder: str = "") -> list[Rule]:
    """The rules of the file in `folder`, which is empty or ends with a slash."""
    rules = []
    for line in text.split("\n"):
        tokens = _TOKEN.findall(line)
        while tokens and tokens[-1] == " ":
            tokens.pop()
        if not tokens or tokens[0] == "#":
            continue
        keeps, folders_only = tokens[0] == "!", tokens[-1] == "/"
        tokens = tokens[keeps : len(tokens) - folders_only]
        anchored = "/" in tokens
        body = _translate(tokens[1:] if tokens[:1] == ["/"] else tokens, anchored)
        pattern = re.compile(re.escape(folder) + body if anchored else body, re.S)
        rules.append(Rule(pattern, anchored, keeps, folders_only))
    return rules


def ignores(rules: list[Rule], path: str, name: str, is_folder: bool) -> bool:
    """The last rule that matches decides."""
    for rule in reversed(rules):
        if (is_folder or not rule.folders_only) and rule.pattern.fullmatch(
            path if rule.anchored else name
        ):
            return not rule.keeps
    return False


def _translate(tokens: list[str], anchored: bool) -> str:
    parts, at = [], 0
    while at < len(tokens):
        token, before, after = tokens[at], tokens[at - 1] if at else "/", tokens[at + 1 : at + 2]
        if token.startswith("**") and anchored and before == "/" and after in ([], ["/"]):
            parts.append("(?:.*/)?" if after else ".+")
            at += 1
        elif token[0] == "*":
            parts.append("[^/]*")
        elif token == "?":
            parts.append("[^/]")
        elif token in ("[", "\\"):  # never closed, which git takes to match nothing
            parts.append(_NOTHING)
        elif token[0] == "[":
            parts.append(_brackets(token[1:-1]))
        else:
            parts.append(re.escape(token[-1]))
        at += 1
    return "".join(parts)


def _brackets(body: str) -> str:
    negated, members = body[:1] in ("!", "^"), ""
    for name, first, last in _IN_BRACKETS.findall(body[negated:]):
        if name:
            members += _CLASSES.get(name, "")
        else:
            members += re.escape(first[-1])
            if last and last[-1] > first[-1]:
                members += f"-{re.escape(last[-1])}"
    return f"(?!/)[{'^' * negated}{members}]" if members else _NOTHING
