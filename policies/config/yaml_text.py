"""Parses YAML into plain data, and records the line of every key."""

import re
from contextlib import suppress
from typing import Any

import yaml
from yaml import MappingNode, Node, SequenceNode

Place = tuple[str | int, ...]
"""The keys and list indices that lead to a value."""

MAX_NODES = 20_000
"""The limit on keys and values, counted with aliases expanded."""
MAX_DEPTH = 16
TOO_MUCH = f"a policy has at most {MAX_NODES} keys and values in {MAX_DEPTH} levels, aliases included"

_BLANKS = re.compile(r"[ \t]+")
_INDENTS = re.compile(r"(?<![^\r\n])[ \xa0]+")
_LONGEST_NUMBER = 100
_VARIABLE_TAG = "!ENV"
"""The one tag that is allowed. Other programs need it before a ${VAR}; here it has no effect."""


class YamlError(Exception):
    """An error in the YAML text, with its line."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def read_yaml(raw: bytes) -> tuple[Any, dict[Place, int]]:
    """Returns the data, and the line of each key.

    Scalars stay text, because only the schema knows that `run: no` or `run: 010` is a name. Under a key
    `options`, whose content goes to another library, YAML's own types apply.
    """
    try:
        root = yaml.compose(raw, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, text = (mark.line, mark.buffer or "") if mark else (0, "")
        raise YamlError(line + 1, f"not valid YAML: {_explain(str(error.problem), text, line)}") from None
    except yaml.reader.ReaderError as error:
        raise YamlError(
            raw.count(b"\n", 0, error.position) + 1, "not UTF-8; save the file as UTF-8"
        ) from None
    reader = _Reader()
    return (reader.read(root, ()) if root else None), reader.lines


def _explain(problem: str, text: str, line: int) -> str:
    """Adds advice to PyYAML's description of a syntax error."""
    content = "".join(text.lstrip("\ufeff").splitlines()[line : line + 1])[:1000]
    if "undefined alias" in problem:  # Without its name, which may be a password that starts with a star.
        return "an alias with * has no anchor with & above it; if it is text, put it in quotes"
    if "another document" in problem:
        return "a policy is one document; remove this --- or what follows it"
    if "\\t" in problem or "\t" in content.strip():
        return f"{problem}; use spaces, not tabs"
    if content.startswith("```"):
        return f"{problem}; remove the lines with ```"
    if "${" in content:
        return f'{problem}; inside {{ }} or [ ], put quotes around a value with "${{VAR}}"'
    if re.search(r"path:[^,]*[][{?]", content):
        return f"{problem}; put quotes around a path with brackets or a question mark"
    return f"{problem}; check the indentation, colons and brackets here and just above"


class _Loader(yaml.SafeLoader):
    """A SafeLoader that enforces the limits while it parses, so that a huge text fails early.

    It also treats no-break spaces as spaces, since text copied from web pages has them and editors do not
    show them. They are preserved in quoted and block scalars, for which the scanner reads a second buffer.
    """

    _nodes = _depth = 0
    buffer: str

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        self._literal = _INDENTS.sub(lambda indent: " " * len(indent[0]), self.buffer)
        self._spaced = self.buffer = self.buffer.replace("\xa0", " ")

    def check_printable(self, data: str) -> None:
        if odd := self.NON_PRINTABLE.search(data):
            line = data.count("\n", 0, odd.start()) + 1
            raise YamlError(line, f"not valid YAML: remove the character {odd[0]!a}")

    def scan_flow_scalar(self, style: str) -> Any:
        self.buffer = self._literal
        return super().scan_flow_scalar(style)

    def scan_block_scalar_ignored_line(self, start_mark: Any) -> None:
        super().scan_block_scalar_ignored_line(start_mark)
        self.buffer = self._literal

    def compose_node(self, parent: Node | None, index: Any) -> Any:
        self._nodes += 1
        self._depth += 1
        if self._nodes > MAX_NODES or self._depth > MAX_DEPTH + 1:
            raise YamlError(self.line + 1, TOO_MUCH)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def fetch_more_tokens(self) -> None:
        self.buffer = self._spaced
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):  # From "\U99999999", or a version of thousands of digits.
            raise YamlError(self.line + 1, "not valid YAML: a number or an escape is too large") from None

    def scan_to_next_token(self) -> None:
        """Also skips tabs that are not indentation, which YAML allows and PyYAML does not."""
        while True:
            super().scan_to_next_token()
            if not (blanks := _BLANKS.match(self.buffer, self.pointer)):
                return
            if self.allow_simple_key and not self.flow_level and self.buffer[blanks.end()] not in "#\r\n\0":
                return
            self.forward(len(blanks[0]))


class _Reader:
    """Converts PyYAML's nodes to plain data, within the limits, and records their lines."""

    def __init__(self) -> None:
        self.lines: dict[Place, int] = {(): 1}
        self._nodes = 0

    def read(self, node: Node, place: Place) -> Any:
        self._count(node, len(place))
        if node.tag.startswith("!") and node.tag != _VARIABLE_TAG:  # Not named: it may be a password.
            advice = "if it is text, put it in quotes; for a variable, write ${VAR}"
            raise YamlError(_line(node), f"a policy has no tags that start with !; {advice}")
        if isinstance(node, MappingNode):
            data = {}
            for name, (key, value) in self._entries(node, len(place)).items():
                self.lines[(*place, name)] = _line(key)
                data[name] = self.read(value, (*place, name))
            return data
        if isinstance(node, SequenceNode):
            self.lines.update({(*place, index): _line(item) for index, item in enumerate(node.value)})
            return [self.read(item, (*place, index)) for index, item in enumerate(node.value)]
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if kind == "null":
            return None
        if "options" in place and kind in ("int", "float", "bool"):
            return _typed(node)
        return node.value

    def _entries(self, node: MappingNode, depth: int) -> dict[str, tuple[Node, Node]]:
        """The key and value nodes of a mapping, with `<<` merges applied. Refuses duplicate keys."""
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            self._count(key, depth)
            if not isinstance(key.value, str):
                raise YamlError(_line(key), "a key must be a plain word")
            if key.value in own:
                first = _line(own[key.value][0])
                raise YamlError(_line(key), f'"{key.value}" is already given on line {first}; remove one')
            if key.tag != "tag:yaml.org,2002:merge":
                own[key.value] = key, value
                continue
            for source in value.value if isinstance(value, SequenceNode) else [value]:
                if not isinstance(source, MappingNode):
                    raise YamlError(_line(key), '"<<" takes a mapping, or a list of them')
                merged = self._entries(source, depth + 1) | merged
        return merged | own

    def _count(self, node: Node, depth: int) -> None:
        self._nodes += 1
        if self._nodes > MAX_NODES or depth > MAX_DEPTH:
            raise YamlError(_line(node), TOO_MUCH)


def _typed(node: Node) -> Any:
    """Converts a scalar to the int, float or bool that YAML takes it for."""
    if len(node.value) <= _LONGEST_NUMBER:
        with suppress(ValueError, LookupError):
            return yaml.constructor.SafeConstructor().construct_object(node)
    raise YamlError(_line(node), "the value is no number that can be read; if it is text, put it in quotes")


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1
