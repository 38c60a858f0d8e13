"""How much memory a table takes, and how much this process may use."""

import contextlib
import math
import os
from pathlib import Path

import torch

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def table_bytes(features: int, width: int) -> int:
    """What training a table takes. Adagrad doubles it, and counting takes 32 bytes a feature."""
    return features * (8 * (width + 1) + 32)


def memory_limit(device: str = "cpu") -> float:
    """In bytes: the least of the machine's, a container's or job's, and `ulimit -v`.

    For a GPU, it is what is free there, with what PyTorch holds and does not use.
    """
    if device != "cpu":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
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
