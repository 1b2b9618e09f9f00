import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.lists.reading import SAS, SOURCE, counts, paths, read, refusal, rows

FILLER = "".join(f"filler/{i:030}.jpg,cat\n" for i in range(4000))


@pytest.mark.parametrize("label", ["a.csv", "-"])
@pytest.mark.parametrize(
    "text",
    [
        '\ufeffpath,label\r\na.jpg,cat\r\n"b,c.jpg",dog\r\n',
        "Label;File Name;Score\ncat;a.jpg;0,5\n;;\ndog;b,c.jpg;1,5\n",
        "sep=;\nlabel;PATH\ncat;a.jpg\ndog;b,c.jpg",
        "\timage\n0\ta.jpg\n1\tb,c.jpg\n",
        'name,photo\nAda,a.jpg\nBo,"b,c.jpg"\n',
        'name,pic,age\nAda,a.jpg,3\nBo,"b,c.jpg",4\n',
        "id|path\n1|a.jpg\n2|b,c.jpg\n",
        'Training files,\nFrom labels.xlsx,\n,\npath,label\na.jpg,cat\n"b,c.jpg",dog\n',
        'Name:,Roadkill\n\npath,label\na.jpg,cat\n"b,c.jpg",dog\n',
        'label , path\n cat , a.jpg \n dog , "b,c.jpg" \n',
        'note,path\n"two\nlines, ""quoted""",a.jpg\n"5" nail,"b,c.jpg"\n',
        'path,label\na.jpg,cat\npath,label\n"b,c.jpg",dog\n',
        'a.jpg,image\n"b,c.jpg",image\n',
        ',File Name\n0,a.jpg\n1,"b,c.jpg"\n',
        'From labels.csv,\npath,label\na.jpg,cat\n"b,c.jpg",dog\n',
        'who,path,when\nJ.Smith,a.jpg,1/2/2024\nA.Jones,"b,c.jpg",2/2/2024\n',
        'path,filename\na.jpg,a.jpg\n"b,c.jpg","b,c.jpg"\n',
        "filename\na.jpg\nb,c.jpg\n",
        'a.jpg\n"b,c.jpg"\n',
    ],
)
def test_tables_as_people_save_them(text, label):
    assert paths(text, label) == ["a.jpg", "b,c.jpg"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("name\n007\n1e5\nNA\n", ["007", "1e5", "NA"]),
        ("file1\nfile2\n", ["file1", "file2"]),
        ("old_file\nnew_file\n", ["old_file", "new_file"]),
        ("007\nimage\n008\n", ["007", "image", "008"]),
        ("a.jpg\nimage\nb.jpg\n", ["a.jpg", "image", "b.jpg"]),
        ("image.jpg,cat\nfile.txt,dog\n", ["image.jpg", "file.txt"]),
        ("Survey of May,\nid,image\n1,a\n2,b\n", ["a", "b"]),
        ("cat,a.jpg\ndog,b.jpg\n", ["a.jpg", "b.jpg"]),
        ('path,n\n" a.jpg ",1\n', [" a.jpg "]),
        ("filename,path\nx.jpg,cam1/x.jpg\n", ["cam1/x.jpg"]),
        ("name,deleted\ncam1/a.jpg,true\n", ["cam1/a.jpg"]),
    ],
)
def test_no_name_is_taken_for_something_else(text, names):
    assert paths(text, "a.csv") == names


def test_a_first_row_that_could_be_either_is_asked_about():
    text = "Aufnahme\na.jpg\nb.jpg\n"
    assert "--column 'Aufnahme' if it is a header, or --column 1" in refusal(text, "a.csv")
    assert paths(text, "a.csv", "aufnahme") == ["a.jpg", "b.jpg"]
    assert paths(text, "a.csv", "1") == ["Aufnahme", "a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    "text", ["LICENSE,document\na.jpg,cat", "Bild,Alter\na.jpg,3", "LICENSE\nimage\na.jpg"]
)
def test_a_header_is_not_guessed(text):
    assert "could be a header" in refusal(text, "a.csv")


def test_a_path_column_that_starts_blank_is_not_passed_over():
    assert "several columns" in refusal("path,mask\n" + ",a.png\n" * 300 + "b.jpg,b.png\n")


def test_two_plausible_columns_are_shown():
    text = f"image,depth\n{SOURCE}a.jpg{SAS},a.png\n"
    message = refusal(text)
    assert "--column" in message
    assert "2 'depth' (such as 'a.png')" in message
    assert paths(text, column="DEPTH") == paths(text, column="2") == ["a.png"]
    assert "no column 'mask'" in refusal(text, column="mask")
    assert "no column '3'" in refusal(text, column="3")


def test_a_column_number_is_never_matched_against_cells():
    assert paths("2,007\n3,008\n", column="2") == ["007", "008"]
    assert "--column" in refusal("2,007\n3,008\n", "a.csv")


def test_rows_are_lines_and_none_with_data_vanishes():
    text = f'path,label\n{FILLER}a.jpg,"x\ny"\n\n,cat\nk=v,w.jpg,dog\nb.jpg\n{FILLER}'
    assert rows(text)[4000:4004] == [
        (4002, "a.jpg"),
        (4005, "(row 4005)"),
        (4006, "(row 4006)"),
        (4007, "b.jpg"),
    ]
    assert [entry.row for entry in read(text) if entry.problem] == [4005, 4006]
    assert rows(text)[-1][0] == 8007


@pytest.mark.parametrize("before", ["", FILLER], ids=["early", "late"])
@pytest.mark.parametrize("after", ["b.jpg,dog\n", 'b.jpg,"dog"\n'])
def test_an_unclosed_quote_does_not_swallow_rows(before, after):
    line = before.count("\n") + 2
    text = f'path,label\n{before}a.jpg,"cat\n{after}'
    assert f"quote on line {line} is not closed" in refusal(text, "a.csv")


@pytest.mark.parametrize("text", ["path\n", "path,label\n,\n", "sep=;\n", ",,\n"])
def test_a_table_without_rows_is_refused(text):
    assert "no names" in refusal(text, "a.csv")


INVENTORY = """\
Name,Content-Length,hdi_isfolder,Deleted,Snapshot,VersionId,IsCurrentVersion
photos/v1/a.jpg,5,,,,,
photos/v1/d,0,true,,,,
photos/v1/gone.jpg,5,,true,,,
photos/v1/snap.jpg,5,,,2024-01-01,,
photos/v1/old.jpg,5,,,,2024-01-01,
photos/v1/d/new.jpg,5,false,false,,2024-01-02,true
photos/v10/b.jpg,5,,,,,
other/v1/c.jpg,5,,,,,
"""


@pytest.mark.parametrize("column", [None, "name"])
def test_an_inventory_gives_the_live_files_under_source(column):
    assert rows(INVENTORY, column=column) == [(2, "a.jpg"), (7, "d/new.jpg")]


def test_an_inventory_of_somewhere_else_says_so():
    text = "Name,Content-Length\ncam1/a.jpg,5\n"
    assert "no file under 'photos/v1/'" in refusal(text)
    assert paths(text, column="Name") == ["cam1/a.jpg"]


CELLS = st.text('ab ,;"\té', max_size=6)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(CELLS.map("x{}.jpg".format), st.text('a,;"\n ', max_size=6)), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_what_the_csv_module_writes_is_read_back(table, delimiter, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("path", "note"), *table])
    assert paths(file.getvalue()) == [name for name, _ in table]


@pytest.mark.parametrize(
    "text", ["a01,photo\na02,sketch\n", "17,document\n18,scan\n", "a.avif,file\nb.avif,saw\n"]
)
def test_a_first_row_whose_label_reads_like_a_heading_is_kept(text):
    assert paths(text, "a.csv", "1") == [line.split(",")[0] for line in text.splitlines()]


def test_an_unquoted_comma_is_harmless_only_behind_a_whole_name():
    assert paths("id,pic,text\n1,a.jpg,Hi, you\n2,b.jpg,Go\n", column="pic") == ["a.jpg", "b.jpg"]
    assert read("thumb,id\na.jpg,x,y\nb.jpg,z\n", name="{id}.png")[0].problem
    moved = read("path,text,split\na.jpg,Hi, you,train\nb.jpg,Go,train\n", where="split=train")
    assert "more cells than the header" in moved[0].problem
    assert paths("split,path,text\ntrain,a.jpg,Hi, you\n", where="split=train") == ["a.jpg"]


@pytest.mark.parametrize("where", ["split != val", "split=train, test", "bad!=True", "bad=FALSE"])
@pytest.mark.parametrize(
    "text",
    [
        "path,split,bad\na.jpg,train,False\nb.jpg,val,True\nc.jpg,test,False\n",
        '{"path": "a.jpg", "split": "train", "bad": false}\n'
        '{"path": "b.jpg", "split": "val", "bad": true}\n'
        '{"path": "c.jpg", "split": "test", "bad": false}\n',
    ],
)
def test_a_condition_may_be_typed_as_people_do(text, where):
    assert paths(text, where=where) == ["a.jpg", "c.jpg"]


def test_a_wide_row_without_a_header_cuts_no_word_short():
    found = read("a.jpg fox\nb.jpg golden eagle\nc.jpg owl\n", where="2!=golden eagle")
    assert [bool(entry.problem) for entry in found] == [False, True, False]
    assert len(paths("a.jpg\tx\nb.jpg\tx\tblurry\nc.jpg\tx\n", where="2=x")) == 3
    assert paths("a.jpg 1\nb.jpg 1 10,20\nc.jpg 2\n", where="2=1") == ["a.jpg", "b.jpg"]


def test_titles_are_counted():
    found = counts("Survey,\nMay,\npath,label\na.jpg,cat\n", "a.csv")
    assert (found["read"], found["filtered_by"]) == (3, {"above the header": 2})


def test_a_word_that_recurs_in_its_column_is_no_heading():
    text = "Makefile,file\na.jpg,file\nb.jpg,link\n"
    assert paths(text, "a.csv", column="1") == ["Makefile", "a.jpg", "b.jpg"]


@pytest.mark.parametrize("header", ["ImageId,EncodedPixels", "Image Index,Finding", "wav,target"])
def test_usual_headings_need_no_flag(header):
    assert paths(f"{header}\na.jpg,1\n", "a.csv") == ["a.jpg"]


@pytest.mark.parametrize("label", ["url", "file", "path", "image", "File Name"])
@pytest.mark.parametrize("names", ["a b c", "cam1/a b.jpg c.jpg", "a.avif b.jpg c.jpg"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_label_beside_a_name_does_not_make_its_row_a_header(label, names, place):
    labels = ["link", "text"]
    labels.insert(place, label)
    text = "".join(f"{name},{kind}\n" for name, kind in zip(names.split(), labels, strict=True))
    assert paths(text, "a.csv", column="1") == names.split()


@pytest.mark.parametrize("label", ["url", "file", "path"])
def test_a_word_above_files_is_asked_about_whatever_its_label(label):
    assert "could be a header" in refusal(f"a,{label}\nb.jpg,link\n", "a.csv")


@pytest.mark.parametrize("header", ["id,url", "nr,url", "name,kind", "id,label"])
def test_a_header_is_found_above_a_column_that_is_given_by_number(header):
    assert paths(f"{header}\nx,https://web/x.jpg\n", "a.csv", column="1") == ["x"]


def test_a_label_above_an_empty_column_is_no_heading():
    assert "could be a header" in refusal("a,image\nb.avif,\n", "a.csv")
