import datetime
import gzip
import io
import json
import random
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from openpyxl.xml.constants import SHEET_MAIN_NS

from stager.errors import UsageError
from stager.lists import Pattern, limits
from stager.lists.names import OUTSIDE
from stager.selection.entry import Entry
from tests.lists.reading import SAS, SOURCE, Pipe, first_batch, paths, read, refusal, rows


@pytest.mark.parametrize("label", ["a.json", "-"])
@pytest.mark.parametrize(
    "text",
    [
        '["a.jpg", null, "b.jpg"]',
        '[{"id": 1, "path": "a.jpg"}, {}, {"path": "b.jpg"}]',
        '[["a.jpg", 0], ["b.jpg", 1]]',
        '["a.jpg", 0]\n["b.jpg", 1]\n',
        '"a.jpg"\n"b.jpg"\n',
        '{"data": {"image": "a.jpg"}}\n\n{\n"data": {"image": "b.jpg"}\n}',
        '{"files": ["a.jpg", "b.jpg"], "classes": ["cat"]}',
        '{"images": [{"file_name": "a.jpg"}, {"file_name": "b.jpg"}], "annotations": [{"id": 1}]}',
        '{"image_url": "AmlDatastore://store/v1/a.jpg", "label": ["cat"]}\n{"image_url": "b.jpg"}',
    ],
)
def test_json_forms(text, label):
    assert paths(text, label) == ["a.jpg", "b.jpg"]


def test_json_lines_may_hold_one_row():
    assert paths('{"image_url": "a.jpg", "label": ["cat"]}') == ["a.jpg"]
    assert paths('{"pic": "a.jpg", "label": ["cat"]}') == ["a.jpg"]


def test_json_rows_are_lines_or_places_in_an_array():
    assert rows('[\n"a",\n\n"b"\n]') == [(1, "a"), (2, "b")]
    assert rows('["a", null, 1.50]') == [(1, "a"), (3, "1.50")]
    assert rows('{"path": "a"}\n\n{"label": "x"}') == [(1, "a"), (3, "(row 3)")]


def test_a_number_too_long_for_int_does_no_harm():
    assert paths('[{"path": "a.jpg", "n": ' + "9" * 5000 + "}]") == ["a.jpg"]


def test_json_values_may_straddle_blocks():
    names = [f"é€{i}.jpg" if i % 2 else 10**9 + i for i in range(20_000)]
    assert paths(json.dumps(names, ensure_ascii=False)) == list(map(str, names))


def test_an_object_too_large_to_hold_is_streamed(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE", 50_000)
    names = [f"{i:040}.jpg" for i in range(5000)]
    images = [{"file_name": name} for name in names]
    coco = {"info": {}, "annotations": [{"id": 1}] * 5000, "images": images, "categories": []}
    assert paths(json.dumps(coco)) == paths(json.dumps(coco), column="file_name") == names
    splits = json.dumps({"train": names, "val": ["b.jpg"]})
    assert "'train', 'val'" in refusal(splits)
    assert paths(splits, column="val") == ["b.jpg"]


def test_one_of_several_arrays_is_chosen_by_column():
    text = '{"train": ["a.jpg"], "val": ["b.jpg"]}'
    assert "'train', 'val'" in refusal(text)
    assert paths(text, column="val") == ["b.jpg"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('["a.jpg", "b.jpg"', "cut short"),
        ('["a.jpg"] "b.jpg"', "more follows"),
        ('{"path": "a"}\n{"path": b}\n', "line 2 is not valid JSON"),
        ("[" * 5000, "nested too deeply"),
        ("[]", "no names"),
        ('{"image": "a.jpg", "mask": "a.png"}', "--column"),
    ],
    ids=range(6),
)
def test_bad_json_is_refused(text, cause):
    assert cause in refusal(text, "a.json")


def test_a_failures_file_is_a_list():
    failure = {"path": "/a", "row": 9, "cause": "missing", "detail": "no such blob as a.jpg"}
    lines = [json.dumps({"version": 1, **failure}), json.dumps({**failure, "path": "b"})]
    assert rows("\n".join(lines)) == [(1, "/a"), (2, "b")]
    assert "version 2" in refusal(json.dumps({"version": 2, **failure}))
    assert paths('{"version": 2, "path": "a.jpg"}') == ["a.jpg"]


def test_a_manifest_is_sent_to_source():
    data = gzip.compress(b'{"format":"stager-manifest","version":1}\n{"path":"a"}\n')
    assert "as SOURCE" in refusal(data, "a.stager")


MLTABLE = f"""\
type: paths
paths:
  - file: 007
  - folder: ./cam[1]/
  - pattern: ./cam?/**/*.jpg
  - file: {SOURCE}a.jpg{SAS}
  - pattern: {SOURCE}a%20b/x?.jpg{SAS}
  - folder: {SOURCE.rstrip("/")}{SAS}
  - folder: .
  - folder: https://other/d{SAS}
transformations:
  - read_delimited: {{paths: [x]}}
"""


@pytest.mark.parametrize("label", ["data/MLTable", "-"])
def test_mltable_paths(label):
    assert read(MLTABLE, label) == [
        Entry("007", row=3),
        Pattern("cam[[]1]/**", 4),
        Pattern("cam?/**/*.jpg", 5),
        Entry("a.jpg", row=6),
        Pattern("a b/x?.jpg", 7),
        Pattern("**", 8),
        Pattern("**", 9),
        Entry("https://other/d", row=10, problem=OUTSIDE),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("type: mltable", "without the `paths:`"),
        ("paths:\n- a.jpg", "line 2"),
        ("paths:\n- files: a.jpg", "line 2"),
        (f"paths:\n- file: '{SAS}", "not valid YAML"),
        ("a: " + "[" * 100, "nested too deeply"),
    ],
)
def test_bad_mltable_is_refused(text, cause):
    assert cause in refusal(text, "MLTable")


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=700)
    return file.getvalue()


def test_parquet_skips_blank_rows_and_reports_nameless_ones():
    names = [f"{i}.jpg" for i in range(1500)]
    data = parquet(label=[1] * 1500 + [None, 2, 3], pic=[*names, None, None, "./z.jpg"])
    assert rows(data) == [*enumerate(names, 1), (1502, "(row 1502)"), (1503, "z.jpg")]
    assert len(first_batch(Pipe(data))) <= 1000


def test_parquet_columns():
    data = parquet(image=pyarrow.array(["a.jpg"]).dictionary_encode(), mask=["a.png"], id=[7])
    assert "'mask'" in refusal(data)
    assert paths(data, column="Image") + paths(data, column="id") == ["a.jpg", "7"]


def test_a_parquet_inventory():
    names = ["photos/v1/a.jpg", "photos/v1/d", "photos/v2/b.jpg"]
    assert paths(parquet(Name=names, hdi_isfolder=[None, True, False])) == ["a.jpg"]


def xlsx(**sheets):
    book = openpyxl.Workbook()
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for row in table:
            sheet.append(row)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def test_xlsx_finds_the_sheet_and_the_header():
    table = [["Survey"], [], ["N", "Path"], [1, " a.jpg "], [2, 17], [3, datetime.date(2024, 1, 2)]]
    data = xlsx(notes=[["Made in May"]], labels=table)
    assert rows(data) == [(4, "a.jpg"), (5, "17"), (6, "(row 6)")]


def test_xlsx_gives_a_merged_cell_to_each_of_its_rows():
    book = openpyxl.Workbook()
    for row in ["path", "split"], ["a.jpg", "val", "a remark"], ["b.jpg"], [], ["c.jpg"], ["d.jpg"]:
        book.active.append(row)
    book.active.merge_cells("B2:B5")
    book.save(out := io.BytesIO())
    assert paths(out.getvalue(), "a.xlsx", where="split=val") == ["a.jpg", "b.jpg", "c.jpg"]
    assert paths(out.getvalue(), "a.xlsx", where="split!=val") == ["d.jpg"]


def test_xlsx_with_two_lists_is_refused():
    assert "'train', 'val'" in refusal(xlsx(train=[["a.jpg"]], val=[["b.jpg"]]))


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (b'"A1:B2"', b'"A1:A1"'),
        (b'<family val="2"', b'<family val="34"'),
        (b"</fills>", b"<fill/></fills>"),
        (b"</dcterms:created>", b" at noon</dcterms:created>"),
        (b"tile_x0001_y.png", b"tile_x005F_x0001_y.png"),
    ],
    ids=["understated size", "font", "fill", "property", "escape"],
)
def test_xlsx_from_other_programs_is_read_whole(usual, odd):
    table = [["a.jpg", 1], ["tile_x0001_y.png", datetime.date(2024, 1, 2)]]
    with zipfile.ZipFile(io.BytesIO(xlsx(a=table))) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    assert any(usual in part for part in parts.values())
    data = zipped({name: part.replace(usual, odd) for name, part in parts.items()})
    assert paths(data) == ["a.jpg", "tile_x0001_y.png"]
    assert paths(data, where="2=2024-01-02") == ["tile_x0001_y.png"]


@pytest.mark.parametrize("make", [parquet, xlsx])
def test_a_file_that_is_cut_or_joined_is_refused(make):
    short, long = make(path=[["a.jpg"]]), make(path=[[f"{i}.jpg"] for i in range(50)])
    assert "damaged" in refusal(short[:-20])
    for joined in (short + long, long + short, short + short):
        assert "its own --files" in refusal(joined)


def test_a_missing_extra_is_named(monkeypatch):
    data = parquet(path=["a.jpg"])
    monkeypatch.delitem(sys.modules, "stager.lists.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install 'stager[parquet]'" in refusal(data)


def test_parquet_structs_lists_and_maps():
    data = parquet(
        audio=[{"bytes": b"RIFF", "path": "a.wav"}, {"bytes": b"RIFF", "path": "b.wav"}],
        frames=[[{"file": "f1.png", "key": True}, {"file": "f2.png", "key": False}], []],
        bands=pyarrow.array(
            [[("red", "r.tif"), ("nir", "n.tif")], [("red", "r2.tif")]],
            pyarrow.map_(pyarrow.string(), pyarrow.string()),
        ),
        fold=[1, 2],
    )
    assert paths(data, column="audio.path") == paths(data, column="audio") == ["a.wav", "b.wav"]
    assert paths(data, column="bands.*") == ["r.tif", "n.tif", "r2.tif"]
    assert paths(data, column="bands.red", where="fold=2") == ["r2.tif"]
    assert paths(data, column="frames.file", where="frames.key=true") == ["f1.png"]
    assert paths(data, name="{fold:02}/{audio.path}") == ["01/a.wav", "02/b.wav"]
    assert "no column 'audio.pth'" in refusal(data, column="audio.pth")


def test_parquet_cells_too_large_for_names_are_refused(monkeypatch):
    assert "longer than 8,192" in read(parquet(path=["x" * 9000] * 200))[0].problem
    monkeypatch.setattr("stager.lists.parquet._SMALL_CHUNK_BYTES", 1000)
    data = parquet(path=["a.jpg", "b.jpg"], text=["x" * 100_000, "y" * 100_000])
    assert paths(data) == ["a.jpg", "b.jpg"]
    assert "over 64 KiB" in refusal(data, column="text")


def with_sheet(rows):
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(xlsx(a=[["a.jpg"]]))) as original,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as changed,
    ):
        for name in original.namelist():
            sheet = f"<worksheet xmlns='{SHEET_MAIN_NS}'><sheetData>{rows}</sheetData></worksheet>"
            changed.writestr(name, sheet if name.endswith("sheet2.xml") else original.read(name))
    return file.getvalue()


def test_xlsx_cells_that_hold_nothing_cost_nothing():
    phonetic = '<rPh sb="0" eb="1"><t>ei</t></rPh>'
    name = f'<c t="inlineStr"><is><r><t>a</t></r><r><t>.jpg</t></r>{phonetic}</is></c>'
    assert rows(with_sheet(f'<row r="7">{name}<c r="XFD7" s="0"/></row>')) == [(7, "a.jpg")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("<c><v>" + "1" * 5_000_000 + "</v></c>", "larger than 2 MiB"),
        ("<c/>" * 20_000, "16,384 columns"),
    ],
    ids=["cell", "row"],
)
def test_xlsx_past_the_limits_of_excel_is_refused(row, cause):
    assert cause in refusal(with_sheet(f"<row>{row}</row>"))


def sheet_row(number, **cells):
    texts = (f'<c r="{at[:2]}" t="str"><v>{text}</v></c>' for at, text in cells.items())
    return f'<row r="{number}">{"".join(texts)}</row>'


@pytest.mark.parametrize(
    "odd",
    [
        sheet_row(3, A3="b.jpg"),
        sheet_row(2, A2="b.jpg"),
        sheet_row(4, A4="b.jpg", A4_again="c.jpg"),
        sheet_row(4, A4="b.jpg", A5="c.jpg"),
    ],
    ids=["repeated row", "earlier row", "repeated cell", "another row's cell"],
)
def test_xlsx_rows_that_are_repeated_or_out_of_order_are_refused(odd):
    assert "repeated or out of order" in refusal(with_sheet(sheet_row(3, A3="a.jpg") + odd))


def test_xlsx_cells_may_come_in_any_order():
    data = with_sheet(sheet_row(1, B1="a.jpg", A1="cat") + sheet_row(2, A2="dog", B2="b.jpg"))
    assert paths(data) == ["a.jpg", "b.jpg"]


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def test_a_zip_file_holds_a_list_or_its_parts():
    beside = {"README.md": "Hello", "__MACOSX/._a.csv": "\0"}
    assert paths(zipped({"d/a.json": '{"files": ["a.jpg"]}', **beside})) == ["a.jpg"]
    assert paths(zipped({"a.parquet": parquet(path=["a.jpg"])})) == ["a.jpg"]
    assert paths(zipped({"2.csv": "path\nb.jpg", "1.csv": "path\na.jpg"})) == ["a.jpg", "b.jpg"]
    assert "several kinds" in refusal(zipped({"a.csv": "a.jpg", "a.jpg": "JFIF"}))


def test_damage_raises_only_usage_errors():
    samples = [
        b'Title\npath,label\n"a,b.jpg",1\nc.jpg,"x\ny"\n',
        b'[{"path": "a.jpg", "n": [1]}, ["b.jpg"], "c"]',
        b"Name,Content-Length,Deleted\nphotos/v1/a,1,\n",
        MLTABLE.encode(),
        parquet(path=["a.jpg", None], n=[1, 2]),
    ]
    chance = random.Random(0)
    refused = 0
    for _ in range(1000):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 3)] = [chance.choice(b'",;\n\t[]{}:\\ \xff\x81a')]
        try:
            read(bytes(data), chance.choice(["-", "a.csv"]), chance.choice([None, "2", "path"]))
        except UsageError:
            refused += 1
    assert 0 < refused < 1000


def test_no_part_is_left_out_for_how_its_name_begins():
    parts = {"_labels.csv": "a.jpg", "license_plates.csv": "b.jpg", "val.csv": "c.jpg"}
    beside = dict.fromkeys(
        ["_SUCCESS", "_run.json", "_tmp/0.csv", "LICENSE-MIT", "README.txt"], "x"
    )
    assert paths(zipped(parts | beside)) == ["a.jpg", "b.jpg", "c.jpg"]


def test_the_links_of_a_stac_item_do_not_win_over_its_assets():
    item = {"links": [{"href": "item.json"}], "assets": {"red": {"href": "red.tif"}}}
    assert "'links.href', 'assets.red.href'" in refusal(json.dumps(item))


def test_one_json_line_is_read_as_many_would_be():
    line = json.dumps({"path": "clips/7", "frames": [1, 2]}) + "\n"
    assert paths(line, "a.jsonl") * 2 == paths(line * 2, "a.jsonl") == ["clips/7"] * 2


@pytest.mark.parametrize(
    "table",
    [
        {"image_id": [7], "mask": ["7.png"]},
        {"image_path": [""] * 300 + ["a.jpg"], "mask_path": ["a.png"] * 301},
        {"image": [{"path": "", "bytes": b"JFIF"}], "mask": [{"path": "a.png", "bytes": b""}]},
    ],
)
def test_a_mask_does_not_win_over_an_image_column_that_shows_no_name(table):
    assert "several columns" in refusal(parquet(**table))


def test_a_lone_value_among_array_rows_is_a_row_of_one_cell():
    table = [["a.jpg", "cat"], "b.jpg", 17]
    lines = "\n".join(map(json.dumps, table))
    for text in (json.dumps(table), json.dumps({"data": table}), lines):
        assert paths(text) == ["a.jpg", "b.jpg", "17"]
    assert paths(lines, where="2=") == ["b.jpg", "17"]
    assert rows(lines, column="2") == [(1, "cat"), (2, "(row 2)"), (3, "(row 3)")]


@pytest.mark.parametrize(
    "document",
    [
        {"a.jpg": ["a.png"], "b.jpg": []},
        {"first": ["a.jpg"], **{str(key): [] for key in range(1200)}, "last": ["b.jpg"]},
        {"images": [{"id": "a.jpg"}], "masks": [{"path": "a.png"}]},
    ],
    ids=["names as keys", "many keys", "identifiers beside masks"],
)
def test_one_part_of_a_document_is_not_taken_for_all_of_it(document):
    assert "--column" in refusal(json.dumps(document))


@pytest.mark.parametrize("count", [20, 1500])
@pytest.mark.parametrize(("orient", "column"), [("columns", "file.*"), ("index", "*.file")])
def test_rows_under_identifiers_are_refused_with_the_path_that_takes_all(orient, column, count):
    import pandas

    names = [f"{number}.jpg" for number in range(count)]
    text = pandas.DataFrame({"file": names, "kind": "fox"}).to_json(orient=orient)
    assert f"add --column '{column}'" in refusal(text, "a.json")
    assert paths(text, "a.json", column=column) == names
