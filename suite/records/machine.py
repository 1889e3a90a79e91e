"""The facts about this machine that a measurement depends on."""

import ctypes
import gc
import hashlib
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

from stepmark.suite.records.results import Machine


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""


def _field(file: str, name: str) -> str:
    """The value of a "name: value" line in one of Linux's /proc files."""
    lines = (line.partition(":") for line in _text(Path(file)).splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), "")


def cpu_quota(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest limit, in cores, on this process's control group or one above it."""
    groups = {Path(line.split(":", 2)[-1].lstrip("/")) for line in _text(membership).splitlines()} | {Path()}
    limits = []
    for group in {above for own in groups for above in (own, *own.parents)}:
        limits.append(_text(cgroups / group / "cpu.max").split())
        limits.append(
            [_text(cgroups / "cpu" / group / f"cpu.cfs_{x}_us").strip() for x in ("quota", "period")]
        )
    quotas = [int(limit[0]) / int(limit[1]) for limit in limits if limit and all(map(str.isdecimal, limit))]
    return min(quotas, default=float("inf"))


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, cpu_quota())))


def has_avx512() -> bool:
    return "avx512f" in _field("/proc/cpuinfo", "flags").split()


def describe() -> tuple[str, Machine]:
    import psutil  # workers import this module, and have no psutil

    processor = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    # Clouds give several generations one name.
    if family := _field("/proc/cpuinfo", "cpu family"):
        processor += f" (family {family}, model {_field('/proc/cpuinfo', 'model')})"
    machine = Machine(
        processor, usable_cores(), psutil.virtual_memory().total, platform.platform(), platform.node()
    )
    identity = f"{machine.hostname} {machine.processor} {machine.cores}"
    return hashlib.sha256(identity.encode()).hexdigest()[:8], machine


def give_memory_back() -> None:
    """glibc keeps what earlier work has freed, which other workers may need."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def reset_peak_memory() -> None:
    """On Linux, so that the peak leaves out compiling, whose memory depends on the state of a cache."""
    give_memory_back()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    if sys.platform == "linux" and (peak := _field("/proc/self/status", "VmHWM")):
        return int(peak.split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
