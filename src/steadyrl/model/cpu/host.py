"""This process's share of the host's memory and cores, and how that memory is handed out."""

import ctypes
import functools
import os
import platform

import torch
import torch.distributed as dist

from steadyrl.core.container import core_limit, memory_bytes
from steadyrl.core.launcher import launched

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def host_bytes() -> int:
    """Divided among the ranks on this machine."""
    place = launched()
    ranks = place.local_size if place else dist.get_world_size() if dist.is_initialized() else 1
    return memory_bytes() // ranks


def respect_core_limit() -> None:
    """torch starts a thread for each core of the machine, and a container's quota would then stall them all in turn."""
    limit = core_limit()
    if limit and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(limit, torch.get_num_threads()))


@functools.cache
def keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, which must then fault in and clear every tensor of every pass.

    This holds for the rest of the process, and is left out if the user has tuned the allocator.
    """
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.getenv("GLIBC_TUNABLES", "")
    libc = _glibc()
    if libc and not is_tuned:
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """glibc keeps what other threads allocated in their own arenas, where this thread never reuses it."""
    libc = _glibc()
    if libc:
        libc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
