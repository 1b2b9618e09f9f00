import asyncio
from time import monotonic

from stager.engine.engine import Engine
from stager.engine.limiter import Limiter
from stager.engine.pacer import Pacer
from stager.storage.base import Cause, RequestError
from stager.storage.http import current_traffic
from stager.threads import cancel_and_wait


def test_an_urgent_call_goes_first_and_a_cancelled_one_frees_its_place():
    async def main():
        engine, order, release = Engine(Limiter(Pacer(1))), [], asyncio.Event()

        async def attempt(name):
            order.append(name)
            await release.wait()

        calls = {
            name: asyncio.create_task(engine.call(attempt, name, urgent=name == "urgent"))
            for name in ("first", "cancelled", "ordinary", "urgent")
        }
        await asyncio.sleep(0)
        calls.pop("cancelled").cancel()
        release.set()
        await asyncio.gather(*calls.values())
        return order, engine.limiter.pacer.in_flight

    assert asyncio.run(main()) == (["first", "urgent", "ordinary"], 0)


def test_urgent_calls_exceed_the_window_but_not_the_users_ceiling():
    async def main():
        engine = Engine(Limiter(Pacer(10)))
        hanging = asyncio.Event().wait
        calls = [asyncio.create_task(engine.call(hanging, urgent=True)) for _ in range(20)]
        await asyncio.sleep(0)
        pacer = engine.limiter.pacer
        counts = pacer.window, pacer.in_flight
        await cancel_and_wait(*calls)
        return counts

    assert asyncio.run(main()) == (4, 10)


def test_a_client_that_is_held_up_does_not_blame_storage():
    async def main():
        engine, reply = Engine(Limiter(Pacer())), asyncio.Event()

        async def attempt():
            current_traffic.get().waiting = True
            await reply.wait()

        call = asyncio.create_task(engine.call(attempt))
        await asyncio.sleep(0)
        for _ in range(12):  # ticks that each come far too late
            engine.limiter._tick(due=monotonic() - 1)
        reply.set()
        await call
        return engine.requests

    assert asyncio.run(main()) == 1


def test_large_requests_get_fewer_places_on_a_slow_link():
    limiter = Limiter(Pacer())
    limiter.pacer.window, limiter.pacer.window_for_large = 100, 32
    assert sum(limiter.try_enter(0, 500_000) for _ in range(100)) == 32
    assert sum(limiter.try_enter(0, 4000) for _ in range(100)) == 68


def test_a_sleeping_request_holds_no_slot():
    async def main():
        engine = Engine(Limiter(Pacer(1)))

        async def refused():
            raise RequestError(Cause.THROTTLED, "busy", retry_after=100)

        sleeper = asyncio.create_task(engine.call(refused))
        await asyncio.sleep(0)
        result = await asyncio.wait_for(engine.call(asyncio.sleep, 0, "passed"), 30)
        return result, engine.sleeping, sleeper.cancel()

    assert asyncio.run(main()) == ("passed", 1, True)


def test_requests_let_in_together_are_refused_as_one_burst():
    async def main():
        pacer, release, refusals = Pacer(2), asyncio.Event(), []
        engine = Engine(Limiter(pacer))

        async def refused():
            raise RequestError(Cause.THROTTLED, "busy", retry_after=100)

        pacer.throttled = lambda now, sent_at, *_: refusals.append((sent_at, now))
        jobs = release.wait, release.wait, refused, refused
        calls = [asyncio.create_task(engine.call(job)) for job in jobs]
        await asyncio.sleep(0)
        release.set()
        while len(refusals) < 2:
            await asyncio.sleep(0)
        await cancel_and_wait(*calls)
        return refusals

    (_, first_refused_at), (second_sent_at, _) = asyncio.run(main())
    assert second_sent_at < first_refused_at
