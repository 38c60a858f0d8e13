"""How much memory this process may use."""

import contextlib
import math
import os
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def memory_limit() -> float:
    """In bytes: the least of the machine's, a container's or job's, and `ulimit -v`."""
    if os.name != "posix":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for each in (group, *group.parents):
            for file in (each / "memory.max", "memory" / each / "memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
                    limits.append(int((CGROUPS / file).read_text()))
    return min(each for each in limits if each > 0)
