"""YAML as people mean it: `1e-6` is a number, `010` is ten, a repeated key is an error, and keys keep their line."""

import functools
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from steadyrl.core.errors import InputError

MAX_DEPTH = 32
MAX_VALUES = 100_000  # counted with aliases expanded

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*$")
_FLOAT = re.compile(r"[-+]?(([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))$")


class _Loader(yaml.SafeLoader):
    """The safe loader, less YAML 1.1's octal and base-60 numbers and its dates."""


class _QuickLoader(_Loader):
    """Takes its events from libyaml, several times as fast. Nodes are still built in Python, which limits recursion."""

    def __init__(self, text: str) -> None:
        super().__init__("")
        events = yaml.CSafeLoader(text)
        vars(self).update(check_event=events.check_event, peek_event=events.peek_event, get_event=events.get_event)


class _TextLoader(_Loader):
    """Leaves every value as the text that was typed."""


class _Dumper(yaml.SafeDumper):
    """Quotes whatever text `_Loader` would read as a number."""


_Loader.yaml_implicit_resolvers = {
    first: [entry for entry in entries if entry[0].removeprefix(_TAG) not in ("int", "float", "timestamp", "value")]
    for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_TextLoader.yaml_implicit_resolvers = {"<": _Loader.yaml_implicit_resolvers["<"]}  # only the merge key
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
    _kind.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))


@dataclass(frozen=True)
class Document:
    value: Any
    lines: Mapping[str, int]  # dotted key -> 1-based line
    repeats: tuple[tuple[str, int], ...] = ()  # keys that were set again, with the line that won


def parse_yaml(text: str, source: str, last_wins: bool = False) -> Document:
    try:
        if yaml.__with_libyaml__:
            with suppress(yaml.YAMLError, UnicodeError):
                if plain := _plain_document(text, source):
                    return plain
        loader, root = _compose(text)
        if root is None:
            return Document(None, {})
        repeats: list[tuple[str, int]] = []
        lines = _key_lines(root, source, repeats if last_wins else None)
        return Document(loader.construct_document(root), lines, tuple(repeats))
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Check the indentation and quotes."
        if "single document" in str(error.context):
            raise InputError(f"{source}{line}: a second YAML document starts here. Keep one in a file.") from None
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}. {fix}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise _too_deep(source) from None


def as_typed(text: str) -> Any:
    """A document that `parse_yaml` has accepted, with `yes` and `007` left as text."""
    return yaml.load(text, _TextLoader)


def _plain_document(text: str, source: str) -> Document | None:
    """In one pass over libyaml's events, since a history has hundreds of revisions to read.

    None for a file with anything that takes the full loader: an alias, a tag, a repeated key or a second document.
    """
    next_event = yaml.CBaseLoader(text).get_event
    lines: dict[str, int] = {}

    def built(event: Any, prefix: str, depth: int) -> Any:
        kind = type(event)
        if kind is yaml.AliasEvent or event.tag or event.anchor:
            raise yaml.YAMLError
        if kind is yaml.ScalarEvent:
            return _typed(event.value) if event.implicit[0] else event.value
        items: dict[Any, Any] = {}
        while type(child := next_event()) not in (yaml.MappingEndEvent, yaml.SequenceEndEvent):
            if depth >= MAX_DEPTH:
                raise _too_deep(source)
            if len(lines) >= MAX_VALUES:
                raise _too_many(source)
            if kind is yaml.MappingStartEvent and type(child) is not yaml.ScalarEvent:
                raise yaml.YAMLError
            marked: Any = child
            if kind is yaml.MappingStartEvent:
                key, dotted, child = built(marked, "", depth), prefix + marked.value, next_event()
            else:
                key, dotted = len(items), f"{prefix}{len(items)}"
            if dotted in lines:
                raise yaml.YAMLError
            lines[dotted] = marked.start_mark.line + 1
            items[key] = built(child, dotted + ".", depth + 1)
        return items if kind is yaml.MappingStartEvent else list(items.values())

    next_event()
    if type(next_event()) is not yaml.DocumentStartEvent:
        return None
    value = built(next_event(), "", 0)
    next_event()
    return Document(value, lines) if type(next_event()) is yaml.StreamEndEvent else None


@functools.lru_cache(maxsize=4096)
def _typed(text: str) -> Any:
    loader: Any = _Loader("")
    return loader.construct_object(yaml.ScalarNode(loader.resolve(yaml.ScalarNode, text, (True, False)), text))


def _compose(text: str) -> tuple[_Loader, yaml.Node | None]:
    if yaml.__with_libyaml__:
        with suppress(yaml.YAMLError, UnicodeError):  # the slow parser then says more clearly what is wrong
            quick = _QuickLoader(text)
            return quick, quick.get_single_node()
    loader = _Loader(text)
    return loader, loader.get_single_node()


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _too_deep(source: str) -> InputError:
    return InputError(f"{source} nests more than {MAX_DEPTH} levels deep. Flatten it, and check its aliases.")


def _too_many(source: str) -> InputError:
    return InputError(f"{source} expands to more than {MAX_VALUES:,} values. Check its aliases.")


def _key_lines(root: yaml.Node, source: str, repeats: list[tuple[str, int]] | None) -> dict[str, int]:
    """Walk the nodes before any value is built, so that an alias bomb or cycle is refused cheaply."""
    lines: dict[str, int] = {}
    pending: list[tuple[yaml.Node, tuple[str, ...]]] = [(root, ())]
    seen = 0
    while pending:
        node, path = pending.pop()
        if len(path) > MAX_DEPTH:
            raise _too_deep(source)
        if isinstance(node, yaml.SequenceNode):
            children = [(str(index), item, item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            children = [(key.value if isinstance(key, yaml.ScalarNode) else "?", key, item) for key, item in node.value]
        else:
            continue
        if (seen := seen + len(children)) > MAX_VALUES:
            raise _too_many(source)
        names: dict[str, int] = {}
        for name, marked, child in children:
            dotted, line = ".".join((*path, name)), marked.start_mark.line + 1
            if name in names and name != "<<":
                if repeats is None:
                    first = names[name]
                    raise InputError(f"{source}:{line}: {dotted} is already set on line {first}. Keep one of them.")
                repeats.append((dotted, line))
                pending = [entry for entry in pending if entry[1] != (*path, name)]
            names[name] = lines[dotted] = line
            pending.append((child, (*path, name)))
    return lines
