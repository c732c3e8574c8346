"""The memory and the cores that this process may use. In a container these are less than the machine's."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_bytes() -> int:
    limits = [*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for (limit,) in limits if limit.isdecimal())])


def core_limit() -> int | None:
    quotas = [*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdecimal()), default=None)


def _settings(controller: str, *files: str) -> Iterator[list[str]]:
    """The words in these files, for our cgroup and each above it. Version 2 has one tree, with no controller's name."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = PurePath(path.lstrip("/"))
            for group in (own, *own.parents) if controller in controllers.split(",") else ():
                with suppress(OSError):
                    yield [word for file in files for word in (CGROUPS / controller / group / file).read_text().split()]
