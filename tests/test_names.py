"""A search for a class should find one."""

import ast
from collections import Counter
from pathlib import Path

import steadyrl


def test_no_public_class_name_is_defined_twice():
    trees = [ast.parse(path.read_text()) for path in Path(steadyrl.__file__).parent.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
