"""The one-pass reader gives what the full loader gives."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from steadyrl.core.errors import InputError
from steadyrl.core.yaml_text import MAX_DEPTH, parse_yaml

WORDS = st.sampled_from(
    ["a", "b.c", "1e-6", "010", "no", "~", "<<", "=", "", "2001-01-01", "x: y", "é", "1:30", "a\nb"]
)
VALUES = st.recursive(
    WORDS | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS | st.integers(0, 3), inner, max_size=4),
)


def outcome(text):
    try:
        return parse_yaml(text, "a.yaml", last_wins=True)
    except InputError as error:
        return str(error)


def assert_alike(text):
    quick = outcome(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(yaml, "__with_libyaml__", False)
        assert quick == outcome(text)


@given(VALUES, st.booleans(), st.booleans())
def test_generated_documents(value, flow, unquoted):
    text = yaml.safe_dump(value, default_flow_style=flow, sort_keys=False)
    assert_alike(text.replace("'", "") if unquoted and not flow else text)


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "# only a comment",
            "a: 1\na: 2",
            "a: 1\n---\nb: 2",
            "a: &x {b: 1}\nc: {<<: *x}",
            "a: !!str 1",
            "? [a]\n: 1",
        ),
        *("a: {<<: {b: 1}}", "a: [1", *("[" * depth + "1" + "]" * depth for depth in (MAX_DEPTH, MAX_DEPTH + 1))),
    ],
)
def test_documents_that_take_the_full_loader(text):
    assert_alike(text)
