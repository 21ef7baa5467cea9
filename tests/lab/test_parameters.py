import pytest

from nbutils.lab.parameters import parse_cell

PARAMETERS = parse_cell("""
count: int = 3  # how many, as in a = b
seed: int = 0
rate: float = 0.5
quick: bool = False
label: str = "é # not a comment"  # a comment
limit: str = "1GiB"
image_dir: str = ""
device: str = "cpu"
""")


def test_reading_a_cell():
    assert (PARAMETERS["count"].default, PARAMETERS["count"].help) == (3, "how many, as in a = b")
    assert (PARAMETERS["label"].default, PARAMETERS["label"].help) == ("é # not a comment", "a comment")


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("quick", "false", False),
        ("quick", "Yes", True),
        ("count", "1e6", 10**6),
        ("count", 1e6, 10**6),
        ("count", "1_000", 1000),
        ("seed", "0", 0),
        ("rate", "2", 2.0),
        ("label", "007", "007"),
        ("limit", 4096, "4096"),
    ],
)
def test_conversions(name, given, expected):
    converted = PARAMETERS[name].convert(given)
    assert (converted, type(converted)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("quick", "maybe"),
        ("count", "1.5"),
        ("count", "0"),
        ("count", True),
        ("count", "1e999999"),
        ("seed", "-1"),
        ("rate", "nan"),
        ("label", None),
        ("limit", "lots"),
        ("image_dir", "no/such/folder"),
        ("device", "gpu"),
    ],
)
def test_refusals_name_the_parameter(name, given):
    with pytest.raises(ValueError, match=name):
        PARAMETERS[name].convert(given)
