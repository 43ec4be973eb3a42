"""YAML as lists, mappings and `Text`. No scalar is interpreted here, so `no` and `1.10` survive."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from muster.config.values import Text, current_folder
from muster.core.errors import InputError
from muster.core.text import read_text

_MAX_VALUES = 500_000
_MAX_CHARACTERS = 32 << 20
_MAX_DEPTH = 40
# Narrow on purpose: `<EOS>` is a fine value, and `(?P<NAME>` a fine pattern.
_UNFILLED = re.compile(
    r"(?<!\(\?P)(?<!<)<(?:fill[ _-]?(?:in|me)|change[ _-]?me|todo|"
    r"(?:your|insert|replace|path[ _-]to)[ _-])[\w -]*>",
    re.IGNORECASE,
)
_NO_BREAK_SPACE = re.compile(r"^ *(?:[\w-]+:|-)?\xa0", re.M)  # where YAML needs a plain one
_UNREADABLE = (RecursionError, AssertionError, ValueError, OverflowError)


def load_file(path: Path, what: str, where: str = "") -> dict[Text, Any]:
    """The mapping in a file. `what` names the file's kind, and `where` is who asked for it."""
    origin = Text(read_text(path, what, where, limit=8 << 20))
    absolute = current_folder() / path
    origin.folder, origin.line = absolute.parent, 1
    near = absolute.is_relative_to(current_folder())
    origin.source = str(absolute.relative_to(current_folder()) if near else path)
    tree = parse(origin)
    if not isinstance(tree, dict):
        example = "run: python train.py" if what.startswith("experiment") else "hosts: gpu[01-08]"
        raise InputError(f"the {what} needs keys with values, such as `{example}`.", origin.where)
    return tree


def parse(origin: Text) -> Any:
    try:
        root = _compose(str(origin))
    except YAMLError as error:
        raise _syntax_error(error, origin) from None
    except _UNREADABLE:
        raise InputError(
            "this cannot be read as YAML, or is nested too deeply.", origin.where
        ) from None
    return None if root is None else _Builder(origin).build(root, 0)


def _compose(text: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # ruamel warns of an anchor's name used twice
        return YAML(typ="base", pure=True).compose(text)


def scalars(tree: Any) -> Iterator[Text]:
    """Every value below `tree`."""
    if isinstance(tree, Text):
        yield tree
    else:
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from scalars(item)


def refuse_unfilled(tree: Any) -> None:
    for text in scalars(tree):
        if match := _UNFILLED.search(text):
            message = f"{match[0]} is still to be filled in. Put your own value there."
            raise InputError(message, text.where_at(match.start()))


class _Builder:
    def __init__(self, origin: Text) -> None:
        self._origin = origin
        self._values = 0
        self._characters = 0
        self._built: dict[int, tuple[Any, int, int]] = {}

    def build(self, node: Node, depth: int) -> Any:
        """An alias is built once but counted at each use, so a bomb is refused and not expanded."""
        if id(node) in self._built:
            tree, values, characters = self._built[id(node)]
            self._count(node, values, characters)
            return tree
        if depth > _MAX_DEPTH:
            raise self._error(node, "this is nested too deeply, or an alias contains itself.")
        values, characters = self._values, self._characters
        if isinstance(node, ScalarNode):
            tree = self._scalar(node)
        elif isinstance(node, MappingNode):
            tree = self._mapping(node, depth)
        else:
            tree = [self.build(item, depth + 1) for item in node.value]
        self._count(node, 1, len(tree))
        self._built[id(node)] = tree, self._values - values, self._characters - characters
        return tree

    def _count(self, node: Node, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > _MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise self._error(
                node, "the file is too large once its aliases are expanded. Use fewer."
            )

    def _scalar(self, node: ScalarNode) -> Text:
        tag = str(node.tag)
        if not tag.startswith("tag:yaml.org,2002:") or "python" in tag:
            raise self._error(node, f"YAML takes {tag} for a tag. Put the value in quotes.")
        if re.search("[\0\ud800-\udfff]", node.value):
            raise self._error(node, "a value cannot hold a NUL or half a character. Remove it.")
        text = self._place(node, node.value)
        text.quoted = node.style not in (None, "")
        text.block = node.style == "|"
        if node.style in ("|", ">") and text.line:
            text.line += 1
        return text

    def _mapping(self, node: MappingNode, depth: int) -> dict[Text, Any]:
        own: dict[Text, Any] = {}
        merged: dict[Text, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                raise self._error(key_node, 'a value that starts with {{ needs quotes: "{{ x }}".')
            key, value = self._scalar(key_node), self.build(value_node, depth + 1)
            if key == "<<" and not key.quoted:
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, dict):
                        raise self._error(key_node, "`<<` merges mappings. Point it at one.")
                    merged.update({name: other[name] for name in other if name not in merged})
            elif key in own:
                first = next(name for name in own if name == key)
                message = f'duplicate key "{key}" (first on line {first.line}). Remove one of them.'
                raise self._error(key_node, message)
            else:
                own[key] = value
        return {name: value for name, value in merged.items() if name not in own} | own

    def _place(self, node: Node, value: str) -> Text:
        text = self._origin.part(value)
        if text.line:
            text.line = node.start_mark.line + 1
        return text

    def _error(self, node: Node, message: str) -> InputError:
        return InputError(message, self._place(node, "").where)


def _fails_alike(text: str, error: YAMLError) -> bool:
    """With plain spaces too. A no-break space is harmless in a `|` block, for one."""
    try:
        _compose(text.replace("\xa0", " "))
    except (YAMLError, *_UNREADABLE) as other:
        marks = (getattr(each, "problem_mark", None) for each in (error, other))
        return len({mark and mark.index for mark in marks}) == 1
    return False


def _syntax_error(error: YAMLError, origin: Text) -> InputError:
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    context = getattr(error, "context", None) or ""
    # An unclosed quote or bracket is noticed far from where it was opened.
    opened = re.search("quoted scalar|flow sequence|flow mapping|simple key", context)
    mark = getattr(error, "context_mark" if opened else "problem_mark", None)
    index = mark.line if mark else origin.count("\n", 0, getattr(error, "position", 0))
    line = [*origin.split("\n"), ""][index]
    if "\t" in line or "'\\t'" in problem:
        advice = "Use spaces, not tabs."
    elif (blank := _NO_BREAK_SPACE.search(origin)) and not _fails_alike(origin, error):
        index = origin.count("\n", 0, blank.start())
        advice = "This line has a no-break space, as from a web page. Type a plain one."
    elif re.search(r"(:|-)\s+\{\{|[\[,]\s*\{\{", line):
        advice = 'A value that starts with {{ needs quotes: "{{ x }}".'
    elif "escape" in problem + context:
        advice = "Use single quotes around text with backslashes."
    elif "mapping values" in problem:
        advice = 'Check the indentation; a value with ": " in it needs quotes or a `|` block.'
    elif "flow" in context:
        advice = "Close the bracket; inside [] or {}, a value such as gpu[01-08] needs quotes."
    elif "document" in problem:
        advice = "Remove the second `---`."
    else:
        advice = "Check the quotes and the indentation."
    where = f"{origin.source}:{index + 1}" if origin.line else origin.source
    return InputError(f"not valid YAML: {problem}. {advice}", where)
