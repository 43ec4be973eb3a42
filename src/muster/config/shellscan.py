"""Follows shell text far enough to know what quoting surrounds each placeholder.

Where it cannot be sure, it says UNSAFE, and only harmless values are let in.
"""

from __future__ import annotations

import re

from muster.core.shell import Quoting

HOLE = "\0"  # stands for a placeholder in the text that is scanned

_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\])+)""")
_OPENERS = re.compile(r"""\$\(\(|\$\(|\$\{|\$\[|\$'|\(\(|[`'"(\[]""")
_CLOSERS = {"'": "'", "$'": "'", '"': '"', "`": "`", "${": "}", "$[": "]", "[": "]"}
_CLOSERS |= {"$(": ")", "(": ")", "$((": "))", "((": "))"}
_PLAIN_INSIDE = {'"': ("'", "$'", "(", "(("), "${": ("(", "((")}
_UNSURE = frozenset({"`", "${", "$((", "((", "$["})
_QUOTES = {"'": Quoting.SINGLE, '"': Quoting.DOUBLE, "$'": Quoting.ANSI}
_WORD_BREAKS = " \t\n;&|()<>"


class Misplaced(Exception):
    def __init__(self, hole: int, message: str) -> None:
        super().__init__(message)
        self.hole = hole


def quotings(text: str) -> list[Quoting | None]:
    """The quoting at each HOLE of `text`; None for one in a comment."""
    return _Scanner(text).scan()


def follows_variable(before: str) -> bool:
    """Whether text put after `before` would lengthen the name in a `$NAME`."""
    return bool(re.search(r"\$[A-Za-z_]\w*\Z", before))


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.open: list[str] = []
        self.found: list[Quoting | None] = []
        self.heredocs: list[tuple[str, bool]] = []  # the end word, and whether tabs are stripped
        self.word_start = True
        self.lost = False

    def scan(self) -> list[Quoting | None]:
        while self.at < len(self.text):
            char, inside = self.text[self.at], self.open[-1] if self.open else ""
            word_start, self.word_start = self.word_start, char in _WORD_BREAKS
            if char == HOLE:
                self._skip(self.at + 1, self._quoting(inside))
            elif char == "\\" and inside != "'":
                self._refuse_hole_after("a backslash", "Double the backslash, or remove it.")
                self.word_start = word_start and self.text.startswith("\\\n", self.at)
                self.at += 2
            elif inside and self.text.startswith(_CLOSERS[inside], self.at):
                self.at += len(_CLOSERS[self.open.pop()])
                self.word_start = inside == "("
            elif inside in ("'", "$'", "`"):
                self.at += 1
            elif self.text.startswith("$$", self.at):
                self.at += 2
            elif not (self._in_commands() and self._command_syntax(char, word_start)):
                self._open_or_pass(inside)
        return self.found

    def _in_commands(self) -> bool:
        nearest = next((mark for mark in reversed(self.open) if mark != "("), "$(")
        return nearest == "$("

    def _open_or_pass(self, inside: str) -> None:
        if self.text[self.at] == "$":
            self._refuse_hole_after("a $", "Remove the $, or write \\$ to keep it.")
        opener = match[0] if (match := _OPENERS.match(self.text, self.at)) else ""
        if opener in _PLAIN_INSIDE.get(inside, ()) or (opener == "[" and inside not in ("$[", "[")):
            opener = ""
        elif opener == "((" and not self._in_commands():
            opener = "("
        if opener:
            self.open.append(opener)
            self.word_start = opener in ("(", "$(")
        self.at += len(opener) or 1

    def _command_syntax(self, char: str, word_start: bool) -> bool:
        """Pass over a comment or a here-document, if one begins here."""
        text, at = self.text, self.at
        if char == "#" and word_start:
            self._skip(self._line_end(at), None)
        elif text.startswith("<<<", at):
            self.at += 3
        elif heredoc := _HEREDOC.match(text, at):
            self.heredocs.append((re.sub(r"""['"\\]""", "", heredoc[2]), bool(heredoc[1])))
            self.lost |= HOLE in heredoc[2]
            self._skip(heredoc.end(), Quoting.UNSAFE)
        elif char == "\n" and self.heredocs:
            self.at += 1
            self._skip_heredocs()
        else:
            # The unmatched `)` of a case pattern would be taken for the end of a `$(`.
            self.lost |= word_start and "$(" in self.open and bool(re.match(r"case\s", text[at:]))
            return False
        return True

    def _skip_heredocs(self) -> None:
        while self.heredocs and self.at < len(self.text):
            word, strip_tabs = self.heredocs[0]
            line = self.text[self.at : self._line_end(self.at)]
            self._skip(self._line_end(self.at) + 1, Quoting.UNSAFE)
            if (line.lstrip("\t") if strip_tabs else line) == word:
                del self.heredocs[0]

    def _quoting(self, inside: str) -> Quoting:
        if self.lost or not _UNSURE.isdisjoint(self.open):
            return Quoting.UNSAFE
        if inside in _QUOTES:
            return _QUOTES[inside]
        # Unquoted, a 2 before `>` would be a file descriptor.
        tight = re.match(r"[\w\0]*[<>]", self.text[self.at + 1 :])
        return Quoting.TIGHT if tight or follows_variable(self.text[: self.at]) else Quoting.BARE

    def _refuse_hole_after(self, what: str, advice: str) -> None:
        if self.text.startswith(HOLE, self.at + 1):
            message = f"{what} just before a placeholder would change its value. {advice}"
            raise Misplaced(len(self.found), message)

    def _skip(self, end: int, quoting: Quoting | None) -> None:
        self.found += [quoting] * self.text.count(HOLE, self.at, end)
        self.at = end

    def _line_end(self, start: int) -> int:
        end = self.text.find("\n", start)
        return len(self.text) if end < 0 else end
