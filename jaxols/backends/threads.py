"""Shares tasks out among the cores. The calling thread takes its part, and sees Ctrl-C between two tasks.

The helpers are daemons. Python would wait at exit for those of a ThreadPoolExecutor, and so for the whole of a call.
"""

import collections
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

exiting = threading.Event()
"""Once it is set, calls that are still running on other threads than the main one give up."""

_ROWS_WORTH_A_THREAD = 100_000

_requests: queue.SimpleQueue[tuple[Future, Callable[[], None]]] = queue.SimpleQueue()
_helpers: list[threading.Thread] = []


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share(work: Callable[[Iterator[Any]], None], tasks: Sequence[Any], threads: int) -> None:
    """Call work on each thread, with its part of the tasks. None is still at it when this returns or raises."""
    if len(tasks) == 1:
        return work(iter(tasks))
    left = iter(tasks)
    futures: list[Future] = [Future() for _ in range(threads - 1)]
    gives_up = threading.current_thread() is not threading.main_thread()

    def next_tasks() -> Iterator[Any]:
        for task in left:
            if gives_up and exiting.is_set():
                raise RuntimeError("Python is exiting.")
            yield task

    try:
        _start_helpers(len(futures))
        for future in futures:
            _requests.put((future, lambda: work(next_tasks())))
        work(next_tasks())
    finally:
        collections.deque(left, maxlen=0)
        _join([future for future in futures if not future.cancel()])


def mapped(function: Callable[[Any], Any], items: Sequence[Any], rows: int) -> list[Any]:
    """function of each item, on several cores if each has enough rows. It should spend its time outside Python."""
    results: list[Any] = [None] * len(items)

    def work(numbers: Iterator[int]) -> None:
        for i in numbers:
            results[i] = function(items[i])

    share(work, range(len(items)), min(cores(), len(items)) if rows >= _ROWS_WORTH_A_THREAD else 1)
    return results


def slices(rows: int) -> list[slice]:
    """One for each core that so many rows are worth."""
    count = max(min(cores(), rows // _ROWS_WORTH_A_THREAD), 1)
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


def _start_helpers(count: int) -> None:
    with contextlib.suppress(RuntimeError):  # no more threads can be started, so the caller does their part
        while len(_helpers) < count:
            helper = threading.Thread(target=_serve, args=(_requests,), name="jaxols", daemon=True)
            helper.start()
            _helpers.append(helper)


def _serve(requests: queue.SimpleQueue) -> None:
    while True:
        _fulfil(*requests.get())


def _fulfil(future: Future, job: Callable[[], None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            job()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)


def _join(futures: list[Future]) -> None:
    """Even through Ctrl-C, since the helpers write to memory that the caller may be about to free."""
    try:
        for future in futures:
            future.exception()
    except KeyboardInterrupt:
        _join(futures)
        raise
    for future in futures:
        future.result()


def _forget_helpers() -> None:
    """A forked child has none of its parent's threads."""
    global _requests
    _requests = queue.SimpleQueue()
    _helpers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
