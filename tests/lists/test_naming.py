import json
import random

import pytest

from stager.errors import UsageError
from stager.lists import Account, Labels, Query, limits, read_given
from tests.lists.reading import BASE, SAS, SOURCE, counts, paths, read_all, refusal, rows

PAIRS = "image,mask,split\na.png,m/a.png,train\nb.png,,val\n\n,,train\nc.png,m/c.png,test\n"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_several_columns_each_give_names_and_every_row_is_counted():
    flags = {"column": ["image", "mask"], "where": "split!=test"}
    assert rows(PAIRS, **flags) == [(2, "a.png"), (2, "m/a.png"), (3, "b.png"), (5, "(row 5)")]
    assert counts(PAIRS, **flags) == {
        "columns": ["image", "mask"],
        "read": 6,
        "names": 3,
        "filtered": 1,
        "blank": 1,
        "failed": 1,
        "filtered_by": {"by --where": 1},
    }


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        (["kind=fox"], "a"),
        (["kind=fox,deer"], "ab"),
        (["kind!=fox,deer"], "cde"),
        (["kind="], "d"),
        (["kind!=", "n=1"], "ac"),
        (["kind=red\\, fox"], "e"),
        (["n=1.0"], "b"),
    ],
)
@pytest.mark.parametrize(
    "text",
    [
        'path,kind,n\na,fox,1\nb,deer,1.0\nc,Fox,1\nd,,1\ne,"red, fox",2\n',
        lines(
            {"path": "a", "kind": "fox", "n": 1},
            {"path": "b", "kind": ["deer"], "n": 1.0},
            {"path": "c", "kind": "Fox", "n": 1},
            {"path": "d", "n": 1},
            {"path": "e", "kind": "red, fox", "n": 2},
        ),
    ],
    ids=["csv", "json"],
)
def test_where_compares_text_exactly(text, where, kept):
    assert paths(text, where=where) == list(kept)


def test_a_row_without_a_name_gives_the_filter_that_leaves_it_out():
    text = lines({"image": "a.jpg"}, {"text": "Hello"})
    assert read_all({"-": text})[1].problem.endswith("add --where 'image!='")
    assert paths(text, where="image!=") == ["a.jpg"]


def test_a_filter_that_keeps_nothing_shows_the_values():
    assert "'train', 'val'" in refusal(PAIRS, column="image", where="split=Train")
    assert "no column 'splt'" in refusal(PAIRS, column="image", where="splt!=train")


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("{dir}/{file}", ["s1/cam A/x%201.JPG", "y.JPG", "(row 4)"]),
        ("{file:unquote:stem}.txt", ["x 1.txt", "y.txt", "(row 4)"]),
        ("{{{id:04}}}/{1:basename:lower}", ["{0007}/cam a", "(row 3)", "(row 4)"]),
    ],
)
def test_names_are_built_from_columns(name, names):
    text = "dir,file,id\ns1\\cam A,x%201.JPG,7\n,y.JPG,8\ns2/,,9\n"
    assert [path for _, path in rows(text, name=name)] == names


@pytest.mark.parametrize(
    "flags",
    [{"name": "a.jpg"}, {"name": "{a"}, {"name": "{}"}, {"name": "{a:up}"}, {"where": "a"}],
    ids=str,
)
def test_a_flag_that_cannot_be_parsed_is_named(flags):
    with pytest.raises(UsageError, match=f"--{next(iter(flags))}"):
        Query.of(**flags)


@pytest.mark.parametrize(
    ("prefix", "name", "path"),
    [
        ("/mnt/d", "/mnt/d/a.wav", "a.wav"),
        ("mnt/d/", "/mnt/d2/a.wav", "mnt/d2/a.wav"),
        ("D:\\sets", "D:\\sets\\x\\a.wav", "x/a.wav"),
        ("s3://bucket/k", "s3://bucket/k/a%20.wav", "a%20.wav"),
        ("https://mirror/k", f"https://mirror/k/a%20b.wav{SAS}", "a b.wav"),
    ],
)
def test_a_leading_folder_is_taken_off(prefix, name, path):
    assert paths(name, strip_prefix=prefix) == [path]


def test_the_flags_apply_to_names_from_a_program():
    query = Query.of(name="{1}.tif", strip_prefix="d")
    [batch] = read_given(["d/7", "d/8"], BASE, query, Account())
    assert [entry.path for entry in batch] == ["7.tif", "8.tif"]


def test_each_list_is_read_by_itself():
    files = {
        "a.csv": "path,kind\na.jpg,fox\n,fox",
        "empty.csv": "path,kind\n",
        "b.tsv": "kind\tpath\nfox\tb.jpg\nfox\t\n",
    }
    assert [entry.path for entry in read_all(files)] == [
        "a.jpg",
        "(row 3 of a.csv)",
        "b.jpg",
        "(row 3 of b.tsv)",
    ]


def test_a_key_may_first_appear_late_or_in_another_list():
    plain = [{"image": f"{i}.png"} for i in range(250)]
    masked = {"image": "x.png", "mask": "m.png"}
    assert paths(lines(*plain, masked), column=["image", "mask"])[-1] == "m.png"
    assert "no column 'msk'" in refusal(lines(*plain, masked), column=["image", "msk"])
    files = {"a.jsonl": lines(*plain), "b.jsonl": lines(masked)}
    assert len(read_all(files, column=["image", "mask"])) == 252
    with pytest.raises(UsageError, match="no row has the column 'msk'"):
        read_all(files, column=["image", "msk"])


SCENES = {
    "root": "eo",
    "stac_extensions": ["https://schemas.example/eo.json"],
    "features": [
        {
            "id": name,
            "properties": {"eo:cloud.cover": cover},
            "geometry": [[0.5] * 40],
            "assets": {
                "red": {"href": f"{SOURCE}{name}/r.tif", "roles": ["data"]},
                "preview": {"href": f"{name}/p.jpg", "roles": ["thumbnail", "overview"]},
            },
        }
        for name, cover in [("s1", 0), ("s2", 80)]
    ],
}
COCO = {
    "info": {"url": ""},
    "licenses": [{"url": "http://licences.example/by"}],
    "annotations": [{"image_id": "c_1.JPG", "category_id": 1}],
    "images": [
        {"id": "c_1.JPG", "file_name": "c/1.JPG", "flickr_url": "http://f.example/1.jpg", "n": 1},
        {"id": "c_2.JPG", "file_name": "c/2.JPG", "flickr_url": "http://f.example/2.jpg", "n": 2},
    ],
}
PANOPTIC = COCO | {"annotations": [{"file_name": "1.png"}]}


@pytest.mark.parametrize("small", [limits.TEXT_CHARACTERS, 10], ids=["whole", "in pieces"])
@pytest.mark.parametrize(
    ("document", "flags", "names"),
    [
        (SCENES, {"column": "features.assets.red.href"}, "s1/r.tif s2/r.tif"),
        (SCENES, {"column": "assets.*.href", "where": "id=s2"}, "s2/r.tif s2/p.jpg"),
        (
            SCENES,
            {"column": "features.assets.*.href", "where": "features.assets.*.roles=overview"},
            "s1/p.jpg s2/p.jpg",
        ),
        (SCENES, {"name": "eo/{id}", "where": "properties.eo:cloud.cover=0"}, "eo/s1"),
        (SCENES["features"][0], {"column": "assets.*.href"}, "s1/r.tif s1/p.jpg"),
        (SCENES["features"][0], {"column": "assets.red.href"}, "s1/r.tif"),
        (COCO, {}, "c/1.JPG c/2.JPG"),
        (COCO, {"column": "images", "where": "images.n=2"}, "c/2.JPG"),
        (
            PANOPTIC,
            {"column": ["images.file_name", "annotations.file_name"]},
            "c/1.JPG c/2.JPG 1.png",
        ),
        (
            {"weight_map": {"a.w": "1.bin", "b.w": "2.bin"}},
            {"column": "weight_map.*"},
            "1.bin 2.bin",
        ),
        ({"train": ["a.jpg"], "val": ["b.jpg"]}, {"column": "*"}, "a.jpg b.jpg"),
        ({"a.jpg": 3, "b.jpg": None}, {"column": "*~"}, "a.jpg b.jpg"),
        ({"path": {"0": "a.jpg", "1": "b.jpg"}}, {"column": "path.*"}, "a.jpg b.jpg"),
        (
            {"v1": {"set": "a"}, "v2": {"set": "b"}},
            {"name": "{*~}.mp4", "where": "set=b"},
            "v2.mp4",
        ),
        ({"columns": ["p", "y"], "data": [["a.jpg", 0], ["b.jpg", 1]]}, {}, "a.jpg b.jpg"),
        ({"set": {"train": [{"image": "a.nii.gz"}]}}, {}, "a.nii.gz"),
        ([{"dir": "v", "frames": ["1", "2"]}], {"name": "{dir}/{frames}.jpg"}, "v/1.jpg v/2.jpg"),
        ([{"turns": [{"text": "Hi"}, {"image": "a.jpg"}]}], {"column": "turns.image"}, "a.jpg"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_anywhere_in_json(monkeypatch, small, document, flags, names):
    monkeypatch.setattr(limits, "TEXT_CHARACTERS", small)
    assert paths(json.dumps(document), "a.json", **flags) == names.split()


def nested(chance, depth):
    kind = chance.choice(["name", "other", "array", "object", "object"][: 5 if depth else 2])
    if kind == "array":
        return [nested(chance, depth - 1) for _ in range(chance.randint(0, 3))]
    if kind == "object":
        keys = chance.sample("abc", chance.randint(0, 3))
        return {key: nested(chance, depth - 1) for key in keys} | {"n": 0}
    return f"{chance.random()}.jpg" if kind == "name" else chance.choice([None, 1, '"]}\\', ""])


def test_an_array_gives_the_names_that_its_items_would_give_as_lines(monkeypatch):
    def entries(text, flags):
        try:
            return read_all({"a.json": text}, **flags)
        except UsageError:
            return []

    chance, read = random.Random(0), 0
    for _ in range(200):
        records = [{"a": nested(chance, 4), "b": nested(chance, 2), "id": 1} for _ in range(2)]
        flags = {"column": chance.choice(["a", "a.b", "a.*", "a.*.c", "a.*~", ["a.a", "b"]])}
        flags["where"] = chance.choice([None, None, "a.c!=1", "b!="])
        monkeypatch.setattr(limits, "TEXT_CHARACTERS", 1 << 16)
        found = entries(lines(*records), flags)
        monkeypatch.setattr(limits, "TEXT_CHARACTERS", chance.randint(1, 9))
        text = json.dumps(records, indent=chance.choice([None, 1]))
        assert entries(text, flags) == found, (text, flags)
        read += bool(found)
    assert read > 50


@pytest.mark.parametrize(
    ("document", "flags", "shown"),
    [
        (PANOPTIC, {}, "'annotations.file_name', 'images.file_name'"),
        (PANOPTIC, {"column": "file_name"}, "'annotations.file_name', 'images.file_name'"),
        (COCO, {"where": "annotations.category_id=1"}, "not in the rows that give the names"),
        (SCENES, {"name": "{root}/{id}"}, "write the value itself"),
        (COCO, {"column": "images.flie_name"}, "'images.file_name'"),
        ({"image": "a.jpg", "masks": ["m.png"]}, {}, "'image', 'masks'"),
        ([{"file_name": "0.png", "depth": "depth/0.png"}], {}, "'depth'"),
        ([{"image_id": "0.png", "mask_path": "m/0.png"}], {}, "'mask_path'"),
        ([{"image": "0a1b", "mask": "m/0.png"}], {}, "'image'"),
        ({"a.jpg": 3}, {}, "*~ every key"),
        ({"path": {"0": "a.jpg", "1": "b.jpg"}}, {}, "* takes every value"),
        ({"ids": ["a", "b"]}, {}, "--name: 1 'ids'"),
    ],
    ids=range(12),
)
def test_two_readings_are_both_shown(document, flags, shown):
    assert shown in refusal(json.dumps(document), **flags)


def test_an_array_that_starts_blank_is_not_passed_over():
    document = {"a": [{"f": "a.jpg"}], "b": [None] * 300 + [{"f": "b.jpg"}], "c": []}
    assert paths(json.dumps(document), column=["a.f", "b.f", "c.f"]) == ["a.jpg", "b.jpg"]


def test_of_mirrors_the_one_under_source_is_taken():
    text = f"url_s3,url_azure\nhttps://s3.example/a.jpg,{SOURCE}a.jpg\n"
    assert counts(text) == {"columns": ["url_azure"], "read": 1, "names": 1}


def test_label_studio_names_a_container_and_no_account():
    tasks = [{"data": {"image": f"azure-blob://{at}/v1/a b.jpg"}} for at in ("photos", "other")]
    inside, outside = read_all({"-": json.dumps(tasks)})
    assert (inside.path, inside.problem, bool(outside.problem)) == ("a b.jpg", None, True)


@pytest.mark.parametrize(
    "cell", ['[""a.jpg"", ""b c.jpg""]', "['a.jpg', 'b c.jpg']", "['a.jpg' 'b c.jpg']"]
)
def test_a_cell_of_a_csv_may_hold_a_list(cell):
    found = rows(f'id,frames\n1,"{cell}"\n2,[]\n3,d.jpg', column="frames")
    assert found == [(2, "a.jpg"), (2, "b c.jpg"), (3, "(row 3)"), (4, "d.jpg")]


def test_urls_with_a_sas_are_noticed():
    account = Account()
    read_all({"-": f"{SOURCE}a.jpg{SAS}"}, account)
    assert account.has_sas


def test_labels_come_from_the_row_of_each_name():
    text = lines(
        {"site": 1, "shots": [{"file": "a.jpg", "tags": ["x"]}, {"file": "b.jpg", "tags": []}]},
        {"site": 2, "shots": [{"file": "c.jpg", "tags": ["x", "y"]}]},
    )
    found = {}
    read_all({"-": text}, labels=Labels(None, lambda e, cells: found.update({e.path: cells})))
    assert found == {
        "a.jpg": {"site": 1, "shots.tags": ["x"]},
        "b.jpg": {"site": 1, "shots.tags": []},
        "c.jpg": {"site": 2, "shots.tags": ["x", "y"]},
    }


def test_the_values_of_an_object_are_the_labels_of_its_keys():
    found = {}
    labels = Labels(None, lambda entry, cells: found.update({entry.path: cells}))
    read_all({"-": '{"a.jpg": 3, "b.jpg": 1}'}, labels=labels, column="*~")
    assert found == {"a.jpg": {"*": 3}, "b.jpg": {"*": 1}}


def test_a_fingerprint_covers_every_flag():
    assert [Query().fingerprint(), Query.of("mask").fingerprint()] == ["None", "'mask'"]
    flags = [{key: "{a}=b"} for key in ("column", "name", "strip_prefix", "where")]
    flags += [{}, {"column": ["{a}=b", "c"]}]
    assert len({Query.of(**each).fingerprint() for each in flags}) == len(flags)


@pytest.mark.parametrize("conversions", ["basename", "unquote:basename"])
@pytest.mark.parametrize("signature", ["x/SECRET", "x%2FSECRET"])
def test_a_conversion_never_sees_a_sas(conversions, signature):
    rows = f"url\nhttps://other.example/a.jpg?sv=1&sig={signature}\n"
    assert paths(rows, "l.csv", name=f"{{url:{conversions}}}") == ["a.jpg"]
