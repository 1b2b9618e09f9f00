"""Help for the event loop: deadlines, cancelling, and threads that never hold up an exit."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from stager.errors import UnavailableError

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Like `asyncio.to_thread`, but a cancelled call is abandoned: it may be stuck on a pipe."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: object) -> None:
        if not outcome.done():
            setter(value)

    def run() -> None:
        result: tuple[Callable[[Any], None], object]
        try:
            result = outcome.set_result, function(*args)
        except BaseException as error:
            result = outcome.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, *result)

    threading.Thread(target=run, name="stager", daemon=True).start()
    return await outcome


async def iterate_in_thread(items: Iterator[T]) -> AsyncGenerator[T, None]:
    while (item := await in_thread(next, items, None)) is not None:
        yield item


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """It raises the first failure itself, and not a group of them."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as failures:
        raise failures.exceptions[0] from None


class Budget:
    """Bytes in memory, handed out in the order of asking."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def take(self, size: int) -> None:
        """More than the total is given once all of it is free."""
        async with self._queue:
            while self._free < min(size, self._total):
                self._freed.clear()
                await self._freed.wait()
            self._free -= size

    def give_back(self, size: int) -> None:
        self._free += size
        self._freed.set()


@contextlib.asynccontextmanager
async def deadline(timeout: float | None, since: float | None = None) -> AsyncIterator[None]:
    """`since` is a time of the event loop, by default now."""
    started = asyncio.get_running_loop().time() if since is None else since
    try:
        async with asyncio.timeout_at(None if timeout is None else started + timeout) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise UnavailableError(
            f"The timeout of {timeout:g} s passed. Run the same command again, or allow more time."
        ) from None
