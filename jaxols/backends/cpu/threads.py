"""Shares tasks out among the cores. The calling thread takes its part, and sees Ctrl-C between two tasks."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_pool = ThreadPoolExecutor(os.cpu_count(), "jaxols")


def share(work: Callable[[Iterator[Any]], None], tasks: Sequence[Any], threads: int) -> None:
    """Call work on each thread, with one iterator over the tasks. None is still at it when this returns or raises."""
    queue = iter(tasks)
    if threads == 1:
        return work(queue)
    helpers: list[Future] = []
    try:
        with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more threads
            helpers.extend(_pool.submit(work, queue) for _ in range(threads - 1))
        work(queue)
    finally:
        collections.deque(queue, maxlen=0)
        _join([helper for helper in helpers if not helper.cancel()])


def _join(helpers: list[Future]) -> None:
    """Even through Ctrl-C, since the helpers write to memory that the caller may be about to free."""
    try:
        for helper in helpers:
            helper.exception()
    except KeyboardInterrupt:
        _join(helpers)
        raise
    for helper in helpers:
        helper.result()


def _forget_pool() -> None:
    """A forked child has none of its parent's threads."""
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "jaxols")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
