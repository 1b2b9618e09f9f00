"""Blocking forms of coroutines."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, wait
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_CLEAN_UP_SECONDS = 1.2
_CLOSING_SECONDS = 30.0


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a loop and thread of its own.

    That works inside a notebook's running loop and after a fork, and lets the calling thread
    handle signals even while a disk hangs. An interrupt cancels the work before it is raised.
    """
    import uvloop

    loop = uvloop.new_event_loop()
    task = loop.create_task(work)
    outcome: Future[T] = Future()

    def drive() -> None:
        try:
            with contextlib.closing(loop):
                try:
                    result = loop.run_until_complete(task)
                finally:
                    loop.run_until_complete(loop.shutdown_asyncgens())
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=drive, name="stager", daemon=True)
    thread.start()
    try:
        while thread.is_alive():
            thread.join(0.2)  # a signal that another thread receives does not end the wait
    except BaseException:
        with contextlib.suppress(BaseException):
            loop.call_soon_threadsafe(task.cancel)
            outcome.exception(_CLEAN_UP_SECONDS)
        raise
    return outcome.result()


def iterate(
    items: AsyncGenerator[T, None], *, must_close: bool = False
) -> Generator[T, None, None]:
    """The items, made on a loop and thread of their own, each one when it is wanted.

    `must_close` closes them before the program exits, which aborts while a thread is in torch.
    """
    import asyncio

    import uvloop

    loop = uvloop.new_event_loop()
    step: asyncio.Task[Any] | None = None

    def drive() -> None:
        with contextlib.closing(loop):
            loop.run_forever()

    async def advance() -> list[T]:
        nonlocal step
        step = asyncio.current_task()
        async for item in items:
            return [item]
        return []

    async def close() -> None:
        try:
            if step is not None and step.cancel():
                await asyncio.wait([step])
            await items.aclose()
            await loop.shutdown_asyncgens()
        finally:
            loop.stop()

    def end(owner: int) -> None:
        if os.getpid() == owner:  # a fork has the loop, but not its thread
            asyncio.run_coroutine_threadsafe(close(), loop)
            if thread is not threading.current_thread():  # the collector may run on any
                thread.join(_CLOSING_SECONDS if must_close else _CLEAN_UP_SECONDS)

    thread = threading.Thread(target=drive, name="stager", daemon=True)
    thread.start()
    # It does nothing once Python is ending, when no other thread can run.
    end_once = weakref.finalize(loop, end, os.getpid())
    end_once.atexit = must_close
    try:
        while True:
            coming = asyncio.run_coroutine_threadsafe(advance(), loop)
            while not wait([coming], 0.2).done:  # as in `run`, so that a signal is noticed
                pass
            if not (found := coming.result()):
                return
            yield found[0]
    finally:
        end_once()


def blocking_iterator(function: Callable[P, AsyncGenerator[T, None]]) -> Callable[P, Iterator[T]]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return iterate(function(*args, **kwargs))

    call.__module__ = "stager"
    return call


def blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(function(*args, **kwargs))

    call.__module__ = "stager"  # where pickle finds it
    return call


class _Context(contextlib.ContextDecorator, Generic[T]):
    """One loop enters the context and another leaves it, so it must not be an async generator."""

    _is_exiting = staticmethod(sys.is_finalizing)  # by then, this module's names are gone

    def __init__(self, context: contextlib.AbstractAsyncContextManager[T]) -> None:
        self._context = context

    def __enter__(self) -> T:
        return run(self._context.__aenter__())

    def __exit__(self, *_: object) -> None:
        # Python closes a suspended generator when no thread can start any more.
        if not self._is_exiting():
            run(self._context.__aexit__(None, None, None))


def blocking_context(
    function: Callable[P, contextlib.AbstractAsyncContextManager[T]],
) -> Callable[P, contextlib.AbstractContextManager[T]]:
    """The process's end must do instead of leaving the context."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> contextlib.AbstractContextManager[T]:
        return _Context(function(*args, **kwargs))

    call.__module__ = "stager"
    return call
