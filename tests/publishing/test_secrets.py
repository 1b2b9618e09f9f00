"""No secret is stored with the files that it sends."""

import base64
import json

import pytest

import stager as library


@pytest.mark.parametrize("given", ["keyword", "variable", "link"])
def test_the_sas_file_is_left_out(sim, write, monkeypatch, caplog, given):
    url, _, sas = sim.url(permissions="rlw").partition("?")
    folder = write({"model": b"weights", "private/sas[1].txt": sas.encode()})
    options = {"sas_file": folder / "private/sas[1].txt"}
    if given == "variable":
        monkeypatch.setenv("STAGER_SAS_FILE", str(options.pop("sas_file")))
    elif given == "link":
        (folder / "..data").symlink_to("private")  # as in a Kubernetes secret
        (folder / "sas").symlink_to("..data/sas[1].txt")
        options = {"sas_file": folder / "sas"}
    assert library.upload(folder, f"{url}/out", **options).names == ["model"]
    assert library.save_checkpoint(folder, f"{url}/run", **options).files == 1
    assert library.publish(folder, "models", registry=f"{url}/reg", **options).files == 1
    assert not [name for name in sim.names() if b"sig=" in sim.content(name)]
    assert "holds the SAS" in caplog.text


@pytest.mark.parametrize("equals", ["=", "%3D", r"\u003d"])
def test_a_list_with_a_sas_is_not_kept(registry, sim, write, tmp_path, equals):
    rows = json.dumps([{"path": "a.jpg", "preview": "https://host/a?sv=1&sig=c2VjcmV0"}])
    (tmp_path / "list.json").write_text(rows.replace("=", equals).replace("&", r"\u0026"))
    with pytest.raises(library.UsageError, match="holds a SAS"):
        library.publish(write({"a.jpg": b"a"}), "photos", files=tmp_path / "list.json")
    assert sim.names() == []


def test_a_tag_may_not_be_an_account_key(registry, write):
    with pytest.raises(library.UsageError, match="a key"):
        library.publish(write({"a": b"a"}), "d", tags={"k": base64.b64encode(bytes(64)).decode()})


@pytest.mark.parametrize("wrap", [lambda url: [url], str.encode, lambda url: {"secret": url}])
def test_no_error_quotes_a_secret_that_was_given_in_the_wrong_form(sim, tmp_path, wrap):
    url = wrap(f"{sim.url(sas=False)}?sv=1&sig=SECRET")
    calls = [
        lambda: library.download(url, tmp_path),
        lambda: library.upload(tmp_path, url),
        lambda: library.download(sim.url(), tmp_path, include=[url]),
        lambda: library.download(sim.url(), tmp_path, take=url),
        lambda: library.list_datasets(registry=url),
    ]
    for call in calls:
        with pytest.raises(library.UsageError) as refusal:
            call()
        assert "SECRET" not in repr(refusal.value)


@pytest.mark.parametrize("between", ["&amp;", r"\u0026", "%26", "%26amp%3B", ";", "&#38;"])
def test_no_failure_quotes_an_escaped_sas(sim, tmp_path, between):
    sim.put("a.jpg", b"a")
    names = ["a.jpg", f"b.jpg?sv=1{between}sig=SECRET"]
    report = library.download(sim.url(), tmp_path / "out", files=names)
    assert report.failed == 1
    assert "SECRET" not in (tmp_path / "out/.stager-failures.jsonl").read_text()


@pytest.mark.parametrize(
    "flag", ["--name", "--strip-prefix", "--where", "--column", "--include", "--exclude"]
)
def test_a_sas_in_a_flag_that_is_stored_is_refused(stager, sim, tmp_path, flag):
    sim.put("a.jpg", b"a")
    folder, _, sas = sim.url().partition("?")
    signature = sas.partition("sig=")[2][:12]
    args = "download", sim.url(), tmp_path / "d", "--files", "-", "--json"
    result = stager(*args, flag, f"{folder}/{{1}}.jpg?{sas}", input="a\n", code=2)
    assert f"{flag} holds a SAS" in result.stderr
    stored = "".join(file.read_text() for file in tmp_path.glob("d/.stager-*"))
    assert signature not in result.stdout + result.stderr + stored


def test_a_column_or_folder_may_be_named_like_a_secret(sim, tmp_path):
    sim.put("AccountKey=42/a.jpg", b"a")
    (rows := tmp_path / "rows.csv").write_text("path,AccountKey\nAccountKey=42/a.jpg,42\n")
    for flags in {"include": "AccountKey=42/*"}, {"files": rows, "where": "AccountKey=42"}:
        assert library.download(sim.url(), tmp_path / "d", **flags).files == 1


def test_another_site_s_signature_is_no_sas(registry, write, tmp_path):
    (rows := tmp_path / "l.csv").write_text(
        "path,page\na.jpg,https://b.example/c?id=1&sig=ACfU3U\n"
    )
    assert library.publish(write({"a.jpg": b"a"}), "photos", files=rows).new
    rows.write_text(f"path,page\na.jpg,https://b.example/c?sig={'A' * 43}%3D\n")
    with pytest.raises(library.UsageError, match="holds a SAS"):
        library.publish(write({"a.jpg": b"a"}), "photos", files=rows)
