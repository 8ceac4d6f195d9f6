import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch.actor import Extent
from monarch.runtime.selector import SelectorError, label_of, parse, say_of_ranks

EXTENT = Extent(["hosts", "gpus"], [2, 4])


@pytest.mark.parametrize(
    ("text", "ranks"),
    [
        ("2", [2]),
        (" 2 , 0 ", [0, 2]),
        ("0-3,6", [0, 1, 2, 3, 6]),
        ("0:8:2", [0, 2, 4, 6]),
        ("5:", [5, 6, 7]),
        (":", list(range(8))),
        ("[0 - 1]", [0, 1]),
        ("RANKS( 1:3 )", [1, 2]),
        ("hosts=1, gpus=(0,2)", [4, 6]),
        ("GPUs = 1-2", [1, 2, 5, 6]),
        ("ranks(gpus=::3,hosts=0)", [0, 3]),
    ],
)
def test_selects(text, ranks):
    assert parse(text).resolve(EXTENT) == ranks


@pytest.mark.parametrize(
    ("text", "position"),
    [
        ("", 0),
        ("0,,2", 2),
        ("1,", 2),
        ("4,1:3", 2),
        ("0-x", 2),
        ("0 2", 2),
        ("-1", 0),
        (":::", 2),
        ("[0", 2),
        ("gpus=", 5),
        ("gpus=0,2", 7),
        ("0:4:0", 0),
        ("0,8", 2),
        ("0:9", 0),
        ("9:", 0),
        ("3-1", 0),
        ("hosts=0, gpu=1", 9),
        ("gpus=0, gpus=1", 8),
        ("0-999999999999999", 0),
    ],
)
def test_errors_point_at_the_character(text, position):
    with pytest.raises(SelectorError) as caught:
        parse(text).resolve(EXTENT)
    assert str(caught.value).splitlines()[-1] == "    " + " " * position + "^"


@given(st.sets(st.integers(0, 63), min_size=1))
def test_a_label_selects_its_ranks(ranks):
    assert parse(f"[{label_of(ranks)}]").resolve(Extent(["gpus"], [64])) == sorted(ranks)


@given(st.lists(st.sampled_from([*"0179,-:=()[] x", "gpus", "hosts", "ranks"]), max_size=9).map("".join))
def test_any_text_is_refused_or_selects_real_ranks(text):
    try:
        ranks = parse(text).resolve(EXTENT)
    except SelectorError as error:
        assert 0 <= error.position <= len(text)
    else:
        assert ranks
        assert ranks == sorted(set(ranks) & set(range(8)))


def test_a_sentence_agrees_with_its_number_of_ranks():
    assert say_of_ranks([1], "was lost with its host") == "rank 1 was lost with its host"
    assert say_of_ranks([1, 2], "was lost with its host") == "ranks 1-2 were lost with their host"
