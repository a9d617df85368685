"""YAML as a tree of text that remembers its lines.

Scalars stay text, so YAML 1.1's guesses (`1e12` is a string, `010` is 8, `no` is false) never
apply. Duplicate keys are refused, and so are trees that aliases or nesting make enormous.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from maiaray.errors import InputError, quote

_MAX_DEPTH = 16
_MAX_NODES = 20_000
_MAX_LETTERS = 16_000_000


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    origin: str
    """For messages: `file, line 3`. A mapping's value carries the line of its key."""


def parse_yaml(text: str, name: str, shipped: bool = False) -> Node:
    """Parse one document. Errors are `InputError`s that start with `name` and the line.

    What is `shipped` goes through libyaml, which is ten times as quick but words errors less well.
    """
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader) if shipped else yaml.SafeLoader
    text = text.replace("\u00a0", " ")  # Text pasted from a web page has no-break spaces.
    try:
        return _TreeBuilder(yaml.parse(text, loader), name).document()
    except yaml.MarkedYAMLError as error:
        raise InputError(_describe_syntax_error(error, name)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{name}, line {line}: holds a control character; remove it.") from None
    except (ValueError, OverflowError) as error:  # The scanner's own, for an escape like \UFFFFFFFF
        raise InputError(f"{name}: not valid YAML: {error}.") from None


def _describe_syntax_error(error: yaml.MarkedYAMLError, name: str) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    message = f"{name}, line {line}: not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line + 1 != line:
        message += f", {error.context} from line {error.context_mark.line + 1}"
    return message + (". Use spaces, not tabs." if "\\t" in message else ".")


class _TreeBuilder:
    def __init__(self, events: Iterator[yaml.Event], name: str) -> None:
        self._events = events
        self._name = name
        # Each alias counts as all that it stands for.
        self._nodes = self._letters = 0
        self._anchors: dict[str, Node] = {}

    def document(self) -> Node:
        roots = [
            self._node(next(self._events), depth=0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if root.value != ""]
        if not roots:
            raise InputError(f"{self._name}: is empty.")
        if len(roots) > 1:
            raise InputError(f"{roots[1].origin}: a second YAML document; keep only one.")
        return roots[0]

    def _node(self, event: yaml.Event, depth: int) -> Node:
        origin = f"{self._name}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(f"{origin}: the alias *{event.anchor} is not defined before use.")
            self._count_again(self._anchors[event.anchor], depth, origin)
            return self._anchors[event.anchor]
        self._count(event.value if isinstance(event, yaml.ScalarEvent) else "", depth, origin)
        if isinstance(event, yaml.ScalarEvent):
            node = Node(event.value, origin)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(list(self._children(depth)), origin)
        else:
            node = Node(self._mapping(depth), origin)
        if isinstance(event, yaml.NodeEvent) and event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, Node]:
        mapping: dict[str, Node] = {}
        children = self._children(depth)
        for key in children:
            if not isinstance(key.value, str):
                raise InputError(f"{key.origin}: a key must be a plain word.")
            if key.value in mapping:
                raise duplicate_key_error(key.value, key.origin, mapping[key.value].origin)
            mapping[key.value] = Node(next(children).value, key.origin)
        return mapping

    def _count(self, text: str, depth: int, origin: str) -> None:
        self._nodes += 1
        self._letters += len(text)
        if depth > _MAX_DEPTH:
            raise InputError(f"{origin}: nested more than {_MAX_DEPTH} levels deep.")
        if self._nodes > _MAX_NODES:
            raise InputError(f"{origin}: more than {_MAX_NODES:,} values, with aliases expanded.")
        if self._letters > _MAX_LETTERS:
            raise InputError(
                f"{origin}: more than {_MAX_LETTERS:,} letters, with aliases expanded."
            )

    def _count_again(self, node: Node, depth: int, origin: str) -> None:
        value = node.value
        self._count(value if isinstance(value, str) else "", depth, origin)
        if isinstance(value, dict):
            value = [each for key, child in value.items() for each in (Node(key, ""), child)]
        for child in () if isinstance(value, str) else value:
            self._count_again(child, depth + 1, origin)


def duplicate_key_error(key: str, origin: str, first_origin: str) -> InputError:
    return InputError(f"{origin}: duplicate key {quote(key)}, already given at {first_origin}.")
