"""Removes what Arrow and pandas put in place of a value that a row does not have."""

import math
from collections.abc import Iterator
from typing import Any


def frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """A pandas frame's rows as plain Python, with None for NaN, NA and NaT."""
    frame = frame.copy(deep=False)
    for name in frame.columns[frame.isna().any()]:  # a gap turns a column of whole numbers into floats
        frame[name] = frame[name].convert_dtypes()
    records = [_without_arrays(row) for row in frame.astype(object).where(frame.notna(), None).to_dict("records")]
    with_gaps = {key for record in records for cell in record.values() for key in _keys_without_values(cell)}
    for record in records:
        yield {name: _whole_numbers(cell, with_gaps) for name, cell in record.items()}


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    if hasattr(value, "tolist") and value.ndim < 2:  # an array of more dimensions may be an image
        value = value.tolist()
    return [_without_arrays(item) for item in value] if isinstance(value, list) else value


def _keys_without_values(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from (key for key, item in value.items() if item is None)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _keys_without_values(item)


def _whole_numbers(value: Any, keys: set[Any], has_gaps: bool = False) -> Any:
    """Inside dicts too, a gap in one row has turned the other rows' whole numbers into floats."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item, keys, key in keys) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item, keys) for item in value]
    return int(value) if has_gaps and isinstance(value, float) and value.is_integer() else value


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def without_padded_keys(value: Any) -> Any:
    """Arrow gives every dict in a column all keys that any of them has, and fills the missing ones with None."""
    if isinstance(value, dict):
        return {key: without_padded_keys(item) for key, item in value.items() if item is not None}
    return [without_padded_keys(item) for item in value] if isinstance(value, list) else value
