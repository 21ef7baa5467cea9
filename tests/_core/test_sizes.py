import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbutils.memory import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MiB", 512 * 2**20),
        ("2 GB", 2 * 10**9),
        ("1.5gib", 3 * 2**29),
        ("800M", 800 * 2**20),
        (" 4Gi\n", 2**32),
        ("1\u00a0kB", 1000),
        (".5k", 512),
        ("1e9", 10**9),
        ("1_000 bytes", 1000),
        ("8.2MB", 8_200_000),
        (np.int64(7), 7),
        (2.5e3, 2500),
        (0, 0),
    ],
)
def test_spellings(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["1,500MB", "", "MB", "-1G", "1 500 MB", "12 apples", "1.2.3G", -1, np.nan, np.inf]
)
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="size"):
        parse_size(text)


@pytest.mark.parametrize("value", [None, True, [1]])
def test_bad_types(value):
    with pytest.raises(TypeError, match="512MiB"):
        parse_size(value)


@given(st.integers(0, 2**70))
def test_a_formatted_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.005)


def test_formatting():
    assert [format_size(n) for n in (0, 1023, 2**20 - 1, -1536)] == ["0 B", "1023 B", "1 MiB", "-1.5 KiB"]
