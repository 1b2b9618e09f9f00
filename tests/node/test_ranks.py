"""When a caller takes the outcome of another's run as its own."""

import pytest

from stager.node.ranks import Caller, RunStatus, is_shared

RUN = RunStatus("ready", 0, exit_code=0, boot="this", began=10, ended=20, launch="job", rank="0")
BEFORE, DURING, AFTER = 5, 15, 25  # when the caller asked

SUCCESS = {}
FAILED_FILES = {"state": "failed", "exit_code": 1}
OUTAGE = {"state": "failed", "exit_code": 5}
REFUSED = {"state": "failed", "exit_code": 3}

PEER = ("job", "1")
SAME_RANK = ("job", "0")  # its next command, which may follow a change that it made
OTHER_LAUNCH = ("another job", "1")
NO_LAUNCH = (None, "")

# How the run differs from RUN, who asks, and at which moments the asker shares the outcome.
CASES = {
    "a rank of the same launch": (SUCCESS, PEER, [BEFORE, DURING]),
    "that rank, when files failed": (FAILED_FILES, PEER, [BEFORE, DURING]),
    "that rank, when the credential was refused": (REFUSED, PEER, [BEFORE, DURING]),
    "the rank that did the run": (SUCCESS, SAME_RANK, [BEFORE]),
    "a rank of another launch": (SUCCESS, OTHER_LAUNCH, [BEFORE]),
    "a caller outside any launch": (SUCCESS, NO_LAUNCH, [BEFORE]),
    "two callers outside any launch are no peers": ({"launch": None}, NO_LAUNCH, [BEFORE]),
    "an outsider, when files failed": (FAILED_FILES, NO_LAUNCH, [BEFORE]),
    "an outsider, when storage was away": (OUTAGE, NO_LAUNCH, [BEFORE]),
    "an outsider tries its own credential": (REFUSED, NO_LAUNCH, []),
    "so does another launch": (REFUSED, OTHER_LAUNCH, []),
    "a run that was killed has no outcome": ({"state": "running", "exit_code": None}, PEER, []),
    "nor has one that was interrupted": ({"state": "stopped", "exit_code": None}, PEER, []),
    "the times of another boot mean nothing": ({"boot": "earlier"}, PEER, []),
}


@pytest.mark.parametrize(("run", "who", "moments"), CASES.values(), ids=CASES)
def test_who_shares_an_outcome(run, who, moments):
    status = RUN._replace(**run)
    callers = [Caller("this", moment, *who) for moment in (BEFORE, DURING, AFTER)]
    assert [caller.asked_at for caller in callers if is_shared(status, caller)] == moments
