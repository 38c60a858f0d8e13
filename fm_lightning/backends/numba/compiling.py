"""How the kernels are compiled, cached and threaded."""

import contextlib
import math
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch

# Numba's cache watches only a function's own file, though its machine code includes what it
# calls from others. A digest of them all in the cache's file name keeps it from going stale.
_SOURCES = zlib.crc32(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py"))))

inner = numba.njit(error_model="numpy", fastmath={"contract"})
"""For a function that only kernels call."""
lean = numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True, _nrt=False)
"""For one that allocates nothing. It counts no references, so its views of arrays are free."""


def kernel(*, parallel: bool) -> Callable[[Any], Any]:
    """For a function that Python calls."""

    def compile_lazily(function: Any) -> Any:
        function.__qualname__ += f"_{_SOURCES:08x}"
        compiled = numba.njit(error_model="numpy", parallel=parallel, nogil=True)(function)
        with contextlib.suppress(RuntimeError):  # With nowhere to write, it compiles each time.
            compiled.enable_caching()
        return compiled

    return compile_lazily


def serial(parallel: Any) -> Any:
    """A parallel kernel, compiled once more with its `prange` as a plain loop."""
    function = FunctionType(parallel.py_func.__code__, parallel.py_func.__globals__)
    function.__qualname__ += "_serial"
    return kernel(parallel=False)(function)


def match_threads(useful: float = math.inf) -> int:
    """Have Numba use as many threads as PyTorch does, if they are useful. Return that number."""
    wanted = torch.get_num_threads()
    threads = int(min(wanted, useful, numba.config.NUMBA_NUM_THREADS))
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # Starting Numba resets the OpenMP pool they share.
        torch.set_num_threads(wanted)
    return threads


def scoring_threads() -> int:
    """Only the main thread may use Numba's pool, since its `workqueue` aborts on two callers."""
    on_main = threading.current_thread() is threading.main_thread()
    return match_threads() if on_main and torch.get_num_threads() > 1 else 1
