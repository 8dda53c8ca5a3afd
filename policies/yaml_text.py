"""Reads YAML into plain data, remembering the line of every key."""

from typing import Any

import yaml
from yaml import MappingNode, Node, SequenceNode

Place = tuple[str | int, ...]

MAX_NODES = 20_000
"""Counted with aliases expanded."""
MAX_DEPTH = 16


class YamlError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def read_yaml(text: str) -> tuple[Any, dict[Place, int]]:
    """Scalars stay text, since only the schema knows that `run: no` or `run: 010` is a name.

    Under a key `options`, whose content goes to another library, YAML's own types apply.
    """
    try:
        # Web pages and chat programs hand out no-break spaces, which nobody can see in an editor.
        root = yaml.compose(text.replace("\xa0", " "), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line if mark else 0
        raise YamlError(line + 1, f"not valid YAML: {error.problem}{_hint(text, line)}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise YamlError(1, f"not valid YAML: {str(error).splitlines()[0]}") from None
    reader = _Reader()
    return (reader.read(root, ()) if root else None), reader.lines


def _hint(text: str, line: int) -> str:
    content = "".join(text.splitlines()[line : line + 1])
    if "\t" in content:
        return "; use spaces, not tabs"
    if content.startswith("```"):
        return "; remove the lines with ```"
    if "${" in content:
        return '; inside { } or [ ], put quotes around a value with "${VAR}"'
    return "; check the indentation, colons and brackets here and just above"


class _Reader:
    def __init__(self) -> None:
        self.lines: dict[Place, int] = {(): 1}
        self._nodes = 0

    def read(self, node: Node, place: Place) -> Any:
        self._count(node, len(place))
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
            return yaml.safe_load(node.value)
        return node.value

    def _entries(self, node: MappingNode, depth: int) -> dict[str, tuple[Node, Node]]:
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
            raise YamlError(
                _line(node), f"more than {MAX_NODES} values or {MAX_DEPTH} levels, aliases included"
            )


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1
