"""The cells of a list that `Dataset` takes for labels."""

import pytest

import stager
from stager.adapters.torch import Dataset


def labels_in(write, text, labels):
    folder = write(dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"], b"x"))
    rows = write({"rows.txt": text.encode()}, "list") / "rows.txt"
    return [label for _, label in Dataset(folder, files=rows, labels=labels)]


def test_a_number_that_is_a_heading_means_that_column(write):
    text = "path,1,2,2021\na.jpg,10,20,30\n"
    assert labels_in(write, text, ["1", "2", "2021"]) == [{"1": "10", "2": "20", "2021": "30"}]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a.jpg Boeing 707\nb.jpg Boeing 747\nc.jpg A320\n", "2"),
        ('a.jpg "golden retriever"\nb.jpg "golden eagle"\n', "2"),
        ("path age y\na.jpg 1 7\nb.jpg 2 8\nc.jpg  9\n", "age"),
    ],
)
def test_a_label_that_spaces_may_have_cut_or_moved_is_refused(write, text, labels):
    with pytest.raises(stager.UsageError, match="use tabs"):
        labels_in(write, text, labels)


@pytest.mark.parametrize(
    "text",
    [
        "path y note\na.jpg x\nb.jpg x\nc.jpg x dark\n",
        "a.jpg x 1 2\n" * 20 + "b.jpg x\nc.jpg x 3 4\n",
    ],
)
def test_optional_last_cells_leave_a_label_as_it_is(write, text):
    assert labels_in(write, text, "2") == ["x"] * 3
