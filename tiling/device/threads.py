"""Handing a task to another thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def submitted(pool: ThreadPoolExecutor, task: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Give the task to the pool. A job that outlives Python's main thread gets no more threads, and does it itself."""
    try:
        return pool.submit(task, *arguments)
    except RuntimeError:
        done: Future[Result] = Future()
        done.set_result(task(*arguments))
        return done
