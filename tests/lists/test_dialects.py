"""Tables are written in many dialects, with hostile text beside the names, and read back."""

import csv
import io
import json
import random

import pytest

from stager.errors import UsageError
from stager.lists import Account
from tests.lists.reading import paths, read, read_all, refusal

WORDS = ['"', '"', '""', ",", ";", "|", "\t", "\n", " ", "'", "\\", "é", "path", "x.png", "said"]
DIALECTS = [
    *((d, quoting) for d in ",;\t|" for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)),
    ("\t", None),
    ("|", None),
    ("json", None),
]


def written(table, delimiter, quoting, end):
    if delimiter == "json":
        return "".join(
            json.dumps(dict(zip(table[0], row, strict=False))) + end for row in table[1:]
        )
    if quoting is None:
        return "".join(delimiter.join(row) + end for row in table)
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=end)
    for row in table:
        writer.writerow(row) if row else file.write(end)
    return file.getvalue()


@pytest.mark.parametrize(("delimiter", "quoting"), DIALECTS)
def test_names_are_read_back_and_every_row_is_counted(delimiter, quoting):
    chance = random.Random(f"{delimiter}{quoting}")
    is_raw = quoting is None and delimiter != "json"
    words = [word for word in WORDS if not is_raw or word not in (delimiter, "\n")]
    refused = 0
    for _ in range(150):
        header = chance.sample(["path", "split", "text", "note"], 4)
        table, names, filtered, blank = [header], [], 0, 0
        for number in range(chance.randint(1, 12)):
            if number and chance.random() < 0.1:
                table.append([])
                blank += 1
                continue
            row = {key: "".join(chance.choices(words, k=chance.randint(0, 4))) for key in header}
            row |= {"path": f"d/{number} é.wav", "split": chance.choice("aab") if number else "a"}
            table.append([row[key] for key in header])
            names += [row["path"]] if row["split"] == "a" else []
            filtered += row["split"] != "a"
        text = written(table, delimiter, quoting, chance.choice(["\n", "\r\n"]))
        account = Account()
        try:
            entries = read_all({"-": text}, account, column="path", where="split=a")
        except UsageError as error:
            assert "two readings" in str(error), text
            refused += 1
            continue
        assert [entry.path for entry in entries] == names, text
        assert (account.rows, account.filtered.total()) == (len(table) - 1, filtered), text
        assert account.blank == blank, text
    assert refused < 3


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize("before", [0, 5000], ids=["early", "late"])
@pytest.mark.parametrize("last", ['and ran."', "and ran.", '"No," she said.'])
def test_a_stray_quote_swallows_no_rows(delimiter, before, last):
    texts = ["Hello, you."] * before + ['"Stop, she said', "It rained.", last, "The end."]
    text = "".join(f"{number}.wav{delimiter}{said}\n" for number, said in enumerate(texts))
    assert paths(text) == [f"{number}.wav" for number in range(len(texts))]
    ids = text.replace(".wav", "")
    assert paths(ids, "a.csv", name="{1}.wav") == paths(text)


def test_a_quote_that_could_hide_rows_of_a_csv_is_asked_about():
    message = refusal('path,note\na.jpg,"big\nb.jpg,small\nc.jpg,5"\n', "a.csv")
    assert "line 2 has two readings: 'b.jpg,small'" in message


@pytest.mark.parametrize("row", ["a.jpg,catb.jpg,dog", "cat,a.jpgdog,b.jpg"])
def test_rows_glued_by_joining_files_are_a_failure(row):
    usual = "x.jpg,cat\n" if row.startswith("a") else "cat,x.jpg\n"
    glued = read(usual * 5 + row + "\n" + usual * 5, "a.csv")[5]
    assert "its own --files" in glued.problem


@pytest.mark.parametrize(
    "text",
    [
        'path\ttext\tage\n1.wav\t"Stop\t\n2.wav\tnow"\n3.wav\tGo\t9\n',
        'path|text\n1.wav|"Stop | go\n2.wav|now"\n3.wav|Go\n',
    ],
)
def test_a_stray_quote_swallows_no_row_of_another_width(text):
    assert paths(text) == ["1.wav", "2.wav", "3.wav"]


@pytest.mark.parametrize(
    "before", ["", '0.wav,5" nail\n', '0.wav,"Hi"\n' * 5000], ids=["first", "inch", "speech"]
)
@pytest.mark.parametrize(
    "rows",
    ['u1,"Stop\nu2,now"\n', '1.wav,"Stop\n2.wav,now, please"\n', '1.wav,"Stop\n2.mp3,now"\n'],
)
def test_a_quote_that_could_hide_identifiers_or_wider_rows_is_asked_about(before, rows):
    assert "two readings" in refusal("path,text\n" + before + rows, "a.csv")


def test_the_quotes_of_a_writer_that_quotes_are_trusted():
    text = 'path,text\n0.wav,"Well, yes"\n1.wav,"See\n2.wav,too"\n'
    assert paths(text, "a.csv") == ["0.wav", "1.wav"]


def test_glued_identifiers_are_a_failure_but_more_labels_are_not():
    usual = "im1,tag1\n" * 9
    assert read(usual + "im2,tag1im3,tag2\n", "a.csv", name="{1}.jpg")[-1].problem
    assert paths(usual + "im2,tag1,tag2\n", "a.csv", name="{1}.jpg")[-1] == "im2.jpg"


def test_a_header_glued_to_a_row_is_a_failure():
    text = "path,label\na.jpg,cat" + "path,label\nb.jpg,cat\n"
    glued, other = read(text, where="label=cat")
    assert "its own --files" in glued.problem and other.path == "b.jpg"
