"""The retry policy on a clock that the test holds, and the scheduler's last line of defence."""

import asyncio
import heapq
import random
from itertools import pairwise
from time import monotonic

import pytest

from stager.engine.engine import Engine
from stager.engine.limiter import Limiter
from stager.engine.pacer import Pacer
from stager.engine.retries import PATIENCE_SECONDS, History, RetryPolicy
from stager.engine.scheduler import Scheduler
from stager.errors import StagerError, UnavailableError
from stager.storage.base import Cause, RequestError
from stager.storage.http import current_traffic

FOR_EVER = 1e9
OUTAGES = [Cause.UNREACHABLE, Cause.SERVER_ERROR, Cause.THROTTLED, Cause.NETWORK, Cause.STALLED]


def endure(cause, requests, seconds, *, reached=True, others_pass_until=0):
    """Requests fail from time 1 for `seconds`. Returns when and how it ended, and the attempts."""
    random.seed(0)
    policy = RetryPolicy()
    policy.answered_at = 1.0 if reached else None
    takes = 15 if cause is Cause.STALLED else 0.01
    due = [(1.0 + takes, n, History(1.0 + takes)) for n in range(requests)]
    attempts = 0
    while due:
        now, n, history = heapq.heappop(due)
        attempts += 1
        passes = now - takes > 1 + seconds
        if passes or now < others_pass_until:
            policy.answered_at, policy.streak = now, 0
        if not passes:
            try:
                delay = policy.delay(now, RequestError(cause, "detail"), history)
            except (RequestError, StagerError) as error:
                return now - 1, type(error), attempts
            heapq.heappush(due, (now + delay + takes, n, history))
    return now - 1, None, attempts


@pytest.mark.parametrize("requests", [1, 3, 8, 256])
@pytest.mark.parametrize("cause", OUTAGES)
def test_a_minute_of_anything_is_survived_by_any_job(cause, requests):
    ended, error, attempts = endure(cause, requests, 60)
    assert error is None
    assert ended < (96 if cause is Cause.STALLED else 66)
    assert attempts < 35 * requests


@pytest.mark.parametrize("cause", OUTAGES)
def test_an_outage_that_lasts_ends_the_run(cause):
    ended, error, _ = endure(cause, 64, FOR_EVER)
    assert error is UnavailableError
    assert 90 <= ended < (125 if cause is Cause.STALLED else 96)


def test_a_host_that_never_answered_is_given_up_sooner():
    ended, error, _ = endure(Cause.UNREACHABLE, 8, FOR_EVER, reached=False)
    assert error is UnavailableError
    assert 12 <= ended < 18


@pytest.mark.parametrize("others_pass_until", [0, FOR_EVER])
@pytest.mark.parametrize("cause", [Cause.SERVER_ERROR, Cause.NETWORK, Cause.STALLED])
def test_one_bad_blob_fails_alone_when_its_time_is_up(cause, others_pass_until):
    ended, error, _ = endure(cause, 1, FOR_EVER, others_pass_until=others_pass_until)
    assert error is RequestError
    assert 90 <= ended < (125 if cause is Cause.STALLED else 91)


def test_throttling_is_waited_out_while_the_run_makes_progress():
    ended, error, _ = endure(Cause.THROTTLED, 1, FOR_EVER, others_pass_until=3600)
    assert error is RequestError
    assert 3600 < ended < 3700


def test_time_spent_throttled_does_not_make_the_next_error_fatal():
    policy, history = RetryPolicy(), History(0)
    policy.answered_at = 200
    policy.delay(200, RequestError(Cause.THROTTLED, ""), history)
    assert policy.delay(201, RequestError(Cause.NETWORK, ""), history) > 0


def test_an_attempt_that_hangs_does_not_outlast_its_request():
    async def hang():
        current_traffic.get().waiting = True
        await asyncio.Event().wait()

    async def play():
        await Engine(Limiter(Pacer()), patience=2).call(hang)

    with pytest.raises(RequestError, match="nothing for 2 s"):  # a second attempt usually gets 5
        asyncio.run(play())


def test_waiting_for_a_turn_uses_up_no_patience(monkeypatch):
    skipped = 0
    for module in ("engine", "limiter"):
        monkeypatch.setattr(f"stager.engine.{module}.monotonic", lambda: monotonic() + skipped)

    async def play():
        engine, outcomes = Engine(Limiter(Pacer(1))), [500, 500, 200]

        async def flaky():
            await asyncio.sleep(0)
            if outcomes.pop(0) == 500:
                raise RequestError(Cause.SERVER_ERROR, "")

        async def hold_the_only_place():
            nonlocal skipped
            while engine.sleeping:
                await asyncio.sleep(0.01)
            skipped = 10 * PATIENCE_SECONDS

        await asyncio.gather(engine.call(flaky), engine.call(hold_the_only_place))
        assert not outcomes

    asyncio.run(play())


@pytest.mark.parametrize("cause", [Cause.NOT_FOUND, Cause.ARCHIVED, Cause.FORBIDDEN, Cause.CHANGED])
def test_a_clear_answer_is_not_asked_for_again(cause):
    assert endure(cause, 1, FOR_EVER)[1:] == (RequestError, 1)


def test_retry_after_is_honoured():
    assert 30 < RetryPolicy().delay(1, RequestError(Cause.THROTTLED, "", 30), History(1)) < 31


def test_a_job_that_is_cancelled_from_within_does_not_pass_for_done():
    async def handle(_item):
        raise asyncio.CancelledError  # as from a shared future that somebody else cancelled

    async def batches():
        yield [1]

    async def play():
        await Scheduler(Engine(Limiter(Pacer())), handle).run(batches())

    with pytest.raises(RuntimeError, match="cancelled"):
        asyncio.run(play())


@pytest.mark.parametrize(("others", "is_soon"), [(0, True), (7, True), (100, False)])
def test_the_last_few_files_of_a_run_are_tried_again_soon(others, is_soon):
    policy, error = RetryPolicy(), RequestError(Cause.THROTTLED, "busy")
    policy.answered_at = 0
    assert (policy.delay(0.5, error, History(0, failures=15), others) < 0.5) == is_soon


def test_a_lone_request_backs_off_exponentially_while_storage_answers_nobody(monkeypatch):
    monkeypatch.setattr(random, "uniform", lambda _, most: most)
    policy, history, now, delays = RetryPolicy(), History(0), 0.0, []
    policy.answered_at = 0
    for _ in range(12):
        delays.append(policy.delay(now, RequestError(Cause.THROTTLED, "busy"), history, 0))
        now += delays[-1]
    assert all(1.2 <= later / earlier <= 1.6 for earlier, later in pairwise(delays))
