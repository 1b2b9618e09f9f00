"""Which checkpoint is the newest, when steps are not saved as they are written."""

import time

import stager as library


def test_steps_that_are_saved_out_of_order_rank_by_step(url, write, restored):
    written = [write({"m": b"%d" % step}, f"step-{step}") for step in (1000, 1500, 500, 750)]
    folders = written[2:] + written[:2]
    for folder in sorted(folders):
        library.save_checkpoint(folder, url)
    names = [checkpoint.name for checkpoint in library.list_checkpoints(url)]
    assert names == [folder.name for folder in folders]
    assert restored()[0] == "step-1500"
    time.sleep(0.02)  # a tick of the files' clock
    library.save_checkpoint(write({"m": b"rolled back"}, "step-600"), url)
    assert restored()[0] == "step-600"


def test_keep_spares_a_later_step_that_was_copied_long_before(url, write, monkeypatch):
    monkeypatch.setattr("stager.publishing.checkpoints._COPY_SECONDS", 0)
    later = write({"m": b"2"}, "step-1000")
    time.sleep(0.02)
    for folder in later, write({"m": b"1"}, "step-900"):
        assert library.save_checkpoint(folder, url, keep=1).deleted == []


def test_a_loss_in_a_name_is_no_step(url, write, restored):
    for folder in [write({"m": loss.encode()}, f"loss-{loss}") for loss in ("0.9", "0.5")]:
        library.save_checkpoint(folder, url, keep=1)
    assert [checkpoint.name for checkpoint in library.list_checkpoints(url)] == ["loss-0.5"]
