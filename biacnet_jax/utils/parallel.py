"""An order-preserving parallel map with bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def get_core_count() -> int:
    """Returns the cores that this process may use, which on a cluster is not all of the node's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int = 0,
    prefetch_count: int = 0,
) -> Iterator[Result]:
    """Yields `function(item)` in order. Threads suffice, as Pillow and hashlib release the GIL."""
    prefetch_count = prefetch_count or max(32, 2 * get_core_count())
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count or get_core_count()) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
