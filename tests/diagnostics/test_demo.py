def test_the_demo_stages_its_subset_under_throttling_and_leaves_nothing(stager, tmp_path):
    # A proxy that is not there, as on a laptop away from the office.
    result = stager("demo", "--json", env={"TMPDIR": tmp_path, "HTTP_PROXY": "http://127.0.0.1:9"})
    report = result.json
    assert (report["downloaded"], report["failed"]) == (1600, 0)
    assert report["requests"] == 1600 + report["throttled"]
    assert report["packed_requests"] <= 16
    assert "stager publish --pack" in result.stderr
    assert "Every byte was checked" in result.stderr
    assert "stager download" in result.stderr
    assert not list(tmp_path.iterdir())
