import asyncio

import pytest

from stager.engine.engine import Engine
from stager.engine.limiter import Limiter
from stager.engine.pacer import Pacer
from stager.engine.watchdog import TICK_SECONDS, Attempt, Watchdog
from stager.storage.base import Cause, RequestError
from stager.units import KIB, MIB


def reissued_after(speed, others, *, latency=0.02, reissues=0, sent=0, waiting=True, patience=90):
    """`speed(time)` is the watched reply's bytes a second, and `others` that of eight more."""
    watchdog, watched = Watchdog(), Attempt(print, reissues)
    watched.waiting, watched.sent, watched.patience = waiting, sent, patience
    watchdog.attempts = {watched, *(Attempt(print, 0) for _ in range(8))}
    watchdog.latencies.append(latency)
    watchdog.uploaded(MIB, 1)
    for tick in range(1, 240):
        now = tick * TICK_SECONDS
        watched.received += int(speed(now) * TICK_SECONDS)
        if watched in watchdog.tick(int(8 * others * now)):
            return now
    return None


@pytest.mark.parametrize(("speed", "reissued"), [(10 * KIB, False), (MIB, True)])
def test_silence_on_a_choked_link_is_not_a_hang(speed, reissued):
    watchdog, silent = Watchdog(), Attempt(print, 0)
    streams = [Attempt(print, 0) for _ in range(30)]
    watchdog.attempts, silent.waiting, found = {silent, *streams}, True, []
    for _ in range(100):
        for stream in streams:
            stream.received += speed // 4
        found += watchdog.tick(0)
    assert (silent in found, silent.in_jam) == (reissued, not reissued)
    watchdog.attempts = {silent}  # the link is free again
    assert any(watchdog.tick(0) for _ in range(20))


def test_new_connections_that_a_busy_server_has_not_taken_up_are_left_alone():
    watchdog = Watchdog()
    watchdog.attempts = {Attempt(print, 0) for _ in range(20)}
    for attempt in watchdog.attempts:
        attempt.waiting = attempt.on_new_connection = True
    assert not any(watchdog.tick(MIB * min(tick, 4)) for tick in range(60))


@pytest.mark.parametrize(("others_flow", "seconds"), [(True, 7.75), (False, 1.75)])
def test_many_silent_attempts_among_flowing_ones_are_a_queue(others_flow, seconds):
    watchdog = Watchdog()
    watchdog.attempts = {Attempt(print, 0) for _ in range(20)}
    watchdog.latencies.append(0.02)
    for attempt in list(watchdog.attempts)[others_flow:]:
        attempt.waiting = True
    ticks = next(tick for tick in range(1, 100) if watchdog.tick(0))
    assert ticks * TICK_SECONDS == seconds


@pytest.mark.parametrize(
    ("speed", "others", "options", "expected"),
    [
        pytest.param(lambda _: 0, MIB, {}, 1.75, id="hung"),
        pytest.param(lambda _: 0, 0, {}, 1.75, id="hung, and alone"),
        pytest.param(lambda _: 2 * KIB, MIB, {}, 1.75, id="a trickle among fast replies"),
        pytest.param(lambda _: 2 * KIB, 2 * KIB, {}, None, id="as slow as the others"),
        pytest.param(lambda _: 2 * MIB, 200 * KIB, {}, None, id="a long range among tiny files"),
        pytest.param(lambda _: 0, MIB, {"latency": 2}, 10.25, id="where all replies are late"),
        pytest.param(lambda now: MIB if now <= 6 else 0, MIB, {}, 12.25, id="with much to lose"),
        pytest.param(lambda _: 0, MIB, {"reissues": 1}, 4.75, id="for the second time"),
        pytest.param(lambda _: 0, MIB, {"reissues": 2}, None, id="for the third time"),
        pytest.param(lambda _: 0, MIB, {"reissues": 2, "patience": 3}, 3, id="out of time"),
        pytest.param(lambda _: KIB, KIB, {"patience": 3}, None, id="out of time, but arriving"),
        pytest.param(lambda _: 0, MIB, {"sent": MIB, "patience": 3}, 5.25, id="maybe leaving"),
        pytest.param(lambda _: 0, MIB, {"waiting": False}, None, id="held back by the disk"),
        pytest.param(lambda _: 0, MIB, {"sent": KIB}, 1.75, id="a small upload"),
        pytest.param(lambda _: 0, MIB, {"sent": 8 * MIB}, 40.25, id="a large upload"),
    ],
)
def test_when_an_attempt_starts_afresh(speed, others, options, expected):
    assert reissued_after(speed, others, **options) == pytest.approx(expected, abs=0.3)


def test_a_request_without_an_answer_counts_as_held_up_from_its_first_try():
    async def held_up():
        engine, seen = Engine(Limiter(Pacer())), []

        async def listing():
            seen.append(engine.load().seconds)
            if len(seen) == 1:
                await asyncio.sleep(0.5)
                raise RequestError(Cause.STALLED, "No answer.")

        await engine.call(listing)
        return seen[1]

    assert asyncio.run(held_up()) >= 0.5
