"""The nesting limit of JSON label files."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skytally.common.errors import InputError
from skytally.datasets import parsing
from skytally.datasets.parsing import MAX_JSON_DEPTH, JsonFile, find_excess_nesting

STRINGS = st.text('[]{}"\\\né人a', max_size=8)
VALUES = st.recursive(
    STRINGS | st.integers(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(STRINGS, children, max_size=3),
)


def compute_depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(compute_depth, value), default=0) if isinstance(value, list) else 0


@settings(deadline=None)
@given(value=VALUES, chunk_size=st.sampled_from([1, 2, 3, 7, 1000]), ensure_ascii=st.booleans())
def test_scan_agrees_with_the_decoded_depth_at_any_chunk_size(value, chunk_size, ensure_ascii):
    text = json.dumps([value], ensure_ascii=ensure_ascii)
    expected_depth = compute_depth([value])
    with patch.object(parsing, "SCAN_CHUNK_CHARACTERS", chunk_size):
        assert find_excess_nesting(text, expected_depth) is None
        assert find_excess_nesting(text, expected_depth - 1) == 1


def test_file_at_the_limit_is_decoded(tmp_path):
    path = tmp_path / "labels.json"
    path.write_text("[" * MAX_JSON_DEPTH + "]" * MAX_JSON_DEPTH)
    assert compute_depth(JsonFile(path).decode(list)) == MAX_JSON_DEPTH


@pytest.mark.parametrize("chunk_size", [5, parsing.SCAN_CHUNK_CHARACTERS])
def test_error_names_the_file_the_line_and_the_limit(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(parsing, "SCAN_CHUNK_CHARACTERS", chunk_size)
    path = tmp_path / "labels.json"
    path.write_text('{"a":\n' * (MAX_JSON_DEPTH + 1) + "0" + "}\n" * (MAX_JSON_DEPTH + 1))
    with pytest.raises(InputError, match=r"labels\.json: nested too deeply at line 101: .* limit of 100 "):
        JsonFile(path)
