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
