"""Threads for work in which Arrow, NumPy or Numba let go of the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

FEW_ROWS = 2000


def in_parallel[T](
    work: Callable[..., T], *arguments: Iterable[Any], rows: int = FEW_ROWS
) -> list[T]:
    """`map`, on as many threads as PyTorch uses, unless there are too few rows to pay for them."""
    columns = [list(each) for each in arguments]
    if len(columns[0]) < 2 or rows < FEW_ROWS:
        return list(map(work, *columns))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(work, *columns))


def one_ahead[T](items: Iterable[T]) -> Iterator[T]:
    """The same items, each made on another thread while the one before it is in use.

    The first is begun at once.
    """

    def made(coming: Future[T | None]) -> Iterator[T]:
        with pool:
            while (item := coming.result()) is not None:
                coming = pool.submit(next, iterator, None)
                yield item

    iterator, pool = iter(items), ThreadPoolExecutor(1)
    return made(pool.submit(next, iterator, None))


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Leave PyTorch's other threads asleep. Once woken, they spin on cores that others may need."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


@cache
def prepare_for_forks() -> None:
    """Have a forked child compute on one thread. GNU OpenMP hangs there once the parent used it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
