"""Lists that libraries alone would misread or refuse, from the file down to DEST."""

import json
import subprocess
import threading

import pytest

import stager as library
from stager.errors import UsageError
from tests.harness import tree

NAMES = ["a.jpg", "b.jpg"]


@pytest.fixture
def download(write, tmp_path):
    source = write(dict.fromkeys([*NAMES, "щи.jpg", "two\r\nlines.jpg"], b"x"), "source")

    def run(content, name="list.csv", **flags):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        dest = tmp_path / "dest"
        library.download(source, dest, files=tmp_path / name, prune=True, **flags)
        return sorted(tree(dest))

    return run


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "a.jpg\nщи.jpg\n"),
        ("list.csv", "path,n\na.jpg,1\nщи.jpg,2\n"),
        ("list.csv", "Файл\na.jpg\nщи.jpg\n"),
        ("list.json", '["a.jpg", "щи.jpg"]'),
        ("list.jsonl", '{"path": "a.jpg"}\n{"path": "щи.jpg"}\n'),
        ("MLTable", "paths:\n- file: a.jpg\n- file: щи.jpg\n"),
    ],
)
def test_a_name_in_another_encoding_needs_the_flag(download, name, text):
    flags = {"column": "Файл"} if "Файл" in text else {}
    for each in ({}, flags):
        with pytest.raises(UsageError, match="--encoding"):
            download(text.encode("cp1251"), name, **each)
    assert download(text.encode("cp1251"), name, encoding="cp1251", **flags) == ["a.jpg", "щи.jpg"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.csv", "path,kind,Größe\na.jpg,fox,1\nb.jpg,écureuil,2\n"),
        ("list.json", '[{"path": "a.jpg", "kind": "fox"}, {"path": "b.jpg", "kind": "écureuil"}]'),
    ],
)
def test_bytes_that_do_not_decode_matter_only_where_they_are_used(download, name, text):
    data = text.encode("cp1252")
    assert download(data, name) == NAMES
    assert download(data, name, where="kind=fox") == ["a.jpg"]
    with pytest.raises(UsageError, match="--encoding"):
        download(data, name, where="kind!=écureuil")
    assert download(data, name, where="kind=écureuil", encoding="cp1252") == ["b.jpg"]


def test_the_encoding_is_a_flag_and_a_hook_key(stager, write, tmp_path):
    source = write({"щи.jpg": b"x"}, "source")
    (names := tmp_path / "list.txt").write_bytes("щи.jpg".encode("cp1251"))
    flags = [source, tmp_path / "dest", "--files", names, "--encoding"]
    assert "not a text encoding" in stager("download", *flags, "base64", code=2).stderr
    stager("download", *flags, "windows-1251")
    keys = 'source = "source"\ndest = "hooked"\nfiles = "list.txt"\nencoding = "cp1251"\n'
    (tmp_path / "node.toml").write_text(f"[[dataset]]\n{keys}")
    library.hook(tmp_path / "node.toml")
    assert tree(tmp_path / "dest") == tree(tmp_path / "hooked") == {"щи.jpg": b"x"}


def test_a_quoted_cell_keeps_its_line_ends(download):
    assert download('n,path\r\n1,"two\r\nlines.jpg"\r\n') == ["two\r\nlines.jpg"]


@pytest.mark.parametrize("reference", ["image_id", "file_name"])
@pytest.mark.parametrize("annotated", [NAMES, NAMES[:1]])
def test_parts_that_name_the_same_files_are_no_ambiguity(download, reference, annotated):
    coco = {
        "annotations": [{reference: name} for name in annotated * 2],
        "images": [{"id": name, "file_name": name} for name in NAMES],
    }
    assert download(json.dumps(coco), "coco.json") == NAMES


def test_parts_that_differ_only_far_down_are_both_offered(download):
    parts = {"one": ["a.jpg"] * 300, "two": ["a.jpg"] * 300 + ["b.jpg"]}
    with pytest.raises(UsageError, match="'one', 'two'"):
        download(json.dumps(parts), "list.json")


@pytest.mark.parametrize("as_lines", [False, True])
def test_what_python_writes_beyond_json_is_read(download, as_lines):
    rows = [
        {"path": "a.jpg", "rate": 1e-05, "n": float("nan"), "text": '\\" NaN \ud83d'},
        {"path": "b.jpg", "rate": 0.5, "n": float("-inf"), "text": "\udce9 \U0001f98a"},
    ]
    text = "\n".join(map(json.dumps, rows)) if as_lines else json.dumps(rows)
    assert download(text, "list.json", where="n=") == NAMES
    assert download(text, "list.json", where="rate!=1e-05") == ["b.jpg"]


def test_a_bad_row_is_named_once(stager, write, tmp_path):
    source, text = write({"a.jpg": b"x"}), "path,n\n,1\na.jpg,2\n"
    result = stager("download", source, tmp_path / "dest", "--files", "-", input=text, code=1)
    assert result.stderr.count("(row 2)") == 1


@pytest.mark.parametrize("line", ["{key}", "AZURE_STORAGE_KEY={key}", "{connection_string}"])
def test_a_key_that_is_given_as_the_list_is_not_told(stager, sim, tmp_path, line):
    secret = line.format(key=sim.key, connection_string=sim.connection_string)
    result = stager("download", sim.url(), tmp_path, "--files", "-", input=secret, code=None)
    stored = "".join(path.read_text(errors="replace") for path in tmp_path.iterdir())
    assert result.code and sim.key[:40] not in result.stdout + result.stderr + stored


def test_the_folders_of_a_partitioned_table_are_its_columns(sim, tmp_path):
    import pandas

    sim.put_all(dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "x y/a.jpg"], b"x"))
    table = pandas.DataFrame({"path": ["a.jpg", "b.jpg", "c.jpg"], "split": ["x y", "val", None]})
    table.to_parquet(folder := tmp_path / "labels.parquet", partition_cols=["split"])
    asked = {
        ("a.jpg", "b.jpg", "c.jpg"): {},
        ("a.jpg",): {"where": "split=x y"},
        ("c.jpg",): {"where": "split="},
        ("x y/a.jpg",): {"where": "path=a.jpg", "name": "{split}/{path}"},
    }
    for number, (names, flags) in enumerate(asked.items()):
        library.download(sim.url(), dest := tmp_path / str(number), files=folder, **flags)
        assert tuple(sorted(tree(dest))) == names
    registry = {"registry": tmp_path / "registry"}
    library.publish(sim.url(), "photos", files=folder, **registry)
    library.download("photos:1/labels", tmp_path / "kept", **registry)
    kept = {"files": tmp_path / "kept/labels.zip", "where": "split=val"}
    assert library.download(sim.url(), tmp_path / "val", **kept).files == 1
    one = {"files": folder / "split=val", "where": "split=val"}
    library.publish(sim.url(), "val", **one, **registry)
    library.download("val:1/labels", tmp_path / "kept", **registry)
    assert library.download(sim.url(), tmp_path / "val", **kept).files == 1


def test_a_stray_quote_does_not_swallow_rows_that_are_known_by_number(sim, tmp_path):
    (rows := tmp_path / "rows.csv").write_text('id,text\n1,a\n2,"Night\n3,b\n4,pizza 12"\n')
    sim.put_all({f"{number}.jpg": b"x" for number in range(1, 5)})
    with pytest.raises(library.UsageError, match="two readings"):
        library.download(sim.url(), tmp_path / "d", files=rows, name="{id}.jpg")
    rows.write_text('id,text\n1,a\n2,"Count to\n3, then pay\n12,50 EUR"\n')
    assert library.download(sim.url(), tmp_path / "d", files=rows, name="{id}.jpg").files == 2


def test_a_sheet_that_continues_a_list_is_not_passed_over(sim, tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    for sheet, cells in (book.active, ["path", "a.jpg"]), (book.create_sheet(), ["b.jpg", "c.jpg"]):
        for cell in cells:
            sheet.append([cell])
    book.save(rows := tmp_path / "rows.xlsx")
    with pytest.raises(library.UsageError, match="several sheets"):
        library.download(sim.url(), tmp_path / "d", files=rows, column="path")
    book.worksheets[1]["A1"], book.worksheets[1]["A2"] = "Notes", "Exported from labels.csv"
    book.save(rows)
    sim.put("a.jpg", b"a")
    assert library.download(sim.url(), tmp_path / "d", files=rows, column="path").files == 1


def test_a_folder_above_a_table_changes_nothing_unless_it_is_named(sim, tmp_path):
    import pandas

    sim.put("a.jpg", b"a")
    (folder := tmp_path / "video=v1.mp4").mkdir()
    pandas.DataFrame({"path": ["a.jpg", None]}).to_parquet(folder / "list.parquet")
    report = library.download(sim.url(), tmp_path / "d", files=folder / "list.parquet")
    assert (report.files, report.failed) == (1, 0)


def test_a_list_that_another_program_is_writing_is_waited_for(stager, sim, tmp_path, monkeypatch):
    sim.put_all(dict.fromkeys(NAMES, b"x"))
    rows, dest = tmp_path / "rows.txt", tmp_path / "d"
    rows.touch(0o600)  # as a temporary file is
    with rows.open("w") as file:
        print(NAMES[0], file=file, flush=True)
        assert stager("download", sim.url(), dest, "--files", rows, "--json").json["files"] == 1
        writer = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    with writer, monkeypatch.context() as patch:
        patch.setattr("stager.sources.name_lists._WRITER_SECONDS", 0)
        with pytest.raises(UsageError, match="open for writing"):
            library.download(sim.url(), dest, files=rows)
        patch.undo()
        threading.Timer(0.3, writer.communicate, [NAMES[1].encode()]).start()
        assert library.download(sim.url(), dest, files=rows).files == 2


def test_a_list_that_the_caller_forgot_to_close_is_refused(sim, tmp_path, monkeypatch):
    monkeypatch.setattr("stager.sources.name_lists._WRITER_SECONDS", 0)
    with (rows := tmp_path / "labels.csv").open("w") as file:
        rows.chmod(0o644)
        file.writelines(f"{number}.jpg,cat\n" for number in range(1000))
        with pytest.raises(UsageError, match="open for writing"):
            library.download(sim.url(), tmp_path / "d", files=rows)


def test_columns_that_agree_only_at_first_are_both_offered(sim, tmp_path):
    sim.put("a.jpg", b"a")
    lines = ["input_path,target_path,notes", *["a.jpg,a.jpg,"] * 250, "a.jpg,a.jpg,same as b.jpg"]
    (rows := tmp_path / "rows.csv").write_text("\n".join(lines))
    assert library.download(sim.url(), tmp_path / "d", files=rows).files == 1
    rows.write_text("\n".join([*lines, "a.jpg,b.jpg,"]))
    with pytest.raises(UsageError, match="several columns"):
        library.download(sim.url(), tmp_path / "d", files=rows)


@pytest.mark.parametrize("header", ["image_path,mask_path", "image,mask", "image,defect"])
def test_a_second_column_of_paths_counts_though_it_starts_late(sim, tmp_path, header):
    lines = [header, *(f"{n}.jpg," for n in range(250)), "last.jpg,last.png"]
    (rows := tmp_path / "rows.csv").write_text("\n".join(lines))
    with pytest.raises(UsageError, match="several columns"):
        library.download(sim.url(), tmp_path / "d", files=rows)
    rows.write_text("\n".join(["file_name,flickr_url", *["a.jpg,"] * 250]))
    sim.put("a.jpg", b"a")
    assert library.download(sim.url(), tmp_path / "d", files=rows).files == 1


@pytest.mark.parametrize("blank", [{}, {"right": None}], ids=["absent", "null"])
@pytest.mark.parametrize("kind", ["json", "jsonl"])
def test_a_second_key_of_paths_counts_though_it_starts_late(sim, tmp_path, kind, blank):
    def download(last, **keywords):
        rows = [*[{"left": "a.jpg"} | blank] * 250, {"left": "a.jpg", "right": last}]
        text = json.dumps(rows) if kind == "json" else "\n".join(map(json.dumps, rows))
        (path := tmp_path / f"rows.{kind}").write_text(text)
        return library.download(sim.url(), tmp_path / "d", files=path, **keywords)

    sim.put_all({"a.jpg": b"a", "b.jpg": b"b"})
    assert download("like b.jpg").files == download(7).files == 1
    for names in ["b.jpg"] if kind == "json" else ["b.jpg", ["b.jpg"]]:
        with pytest.raises(UsageError, match=r"several columns.*'right'"):
            download(names)
    assert download("b.jpg", column=["left", "right"]).files == 2


def test_a_table_is_no_licence_whatever_its_name(sim, write, tmp_path):
    sim.put_all(dict.fromkeys(NAMES, b"x"))
    lists = {"CARS.csv": b"a.jpg", "LICENSE_PLATES.csv": b"b.jpg", "LICENSE-MIT.txt": b"Free"}
    assert library.download(sim.url(), tmp_path / "d", files=write(lists)).files == 2
