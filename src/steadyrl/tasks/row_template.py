"""`data.template`, which words a row's prompt from its columns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import missing

from steadyrl.core.errors import InputError
from steadyrl.core.recipe_file import names_a_template_file
from steadyrl.core.text import excerpt, read_text
from steadyrl.tasks.cells import structured
from steadyrl.tasks.fillers import is_absent


def template_source(setting: str) -> str:
    return read_text(Path(setting)) if names_a_template_file(setting) else setting


class RowTemplate:
    def __init__(self, setting: str) -> None:
        source = template_source(setting)
        environment = ImmutableSandboxedEnvironment(undefined=_Undefined, finalize=_refuse_absent)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"data.template is not valid Jinja, on its line {error.lineno}: {error.message}") from None
        tree = environment.parse(source)
        self.variables = jinja2.meta.find_undeclared_variables(tree)
        joined = [one.node for one in tree.find_all(nodes.Filter) if one.name == "join"]
        printed = {id(node) for node in (*joined, *(node for one in tree.find_all(nodes.Output) for node in one.nodes))}
        # Those that are tested or calculated with need their type, and those that are iterated over must be lists.
        self.typed_variables = {name.name for name in tree.find_all(nodes.Name) if id(name) not in printed}
        iterated = (*joined, *(loop.iter for loop in tree.find_all(nodes.For)))
        self._lists = {node.name for node in iterated if isinstance(node, nodes.Name)}
        if not self.variables:
            raise InputError(
                f"data.template is {excerpt(source)}, which uses no column, so every task would be the same. "
                "Write {{ content }} where the prompt belongs, or give the name of a .jinja file."
            )

    def fill(self, content: str | None, columns: Mapping[str, Any]) -> str:
        given = {} if content is None else {"content": content, "prompt": content}
        given |= {name: structured(columns[name]) for name in self._lists if isinstance(columns.get(name), str)}
        try:
            return self._template.render({name: value for name, value in columns.items() if value is not None} | given)
        except Exception as error:  # a template is the user's code
            names = ", ".join(columns)
            raise ValueError(f"data.template fails here: {error}. The row's columns are {names}.") from None


class _Undefined(jinja2.StrictUndefined):
    """A key that a column's dict lacks may be tested, as in `{% if info.hint %}`, but not shown."""

    def __bool__(self) -> bool:  # type: ignore[override]
        if self._undefined_obj is missing:
            self._fail_with_undefined_error()
        return False


def _refuse_absent(value: Any) -> Any:
    if is_absent(value):
        raise ValueError(f"it would show an empty value as the word {value}")
    return value
