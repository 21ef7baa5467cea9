"""What the operating system counts for one process."""

import contextlib
import ctypes
import sys

import psutil


def proc_status(pid: int | str = "self") -> dict[str, int]:
    """Return the sizes in Linux's /proc/PID/status, in bytes; nothing elsewhere or for a dead process."""
    try:
        with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
            lines = [line.split() for line in file.read().splitlines() if line.endswith(b" kB")]
    except OSError:
        return {}
    return {line[0][:-1].decode(): int(line[1]) * 1024 for line in lines if len(line) == 3}


def resident_and_peak(pid: int | None = None) -> tuple[int, int]:
    """Return resident bytes and their high-water mark, which is the same where the kernel keeps none."""
    status = proc_status(pid or "self")
    resident = status["VmRSS"] if "VmRSS" in status else psutil.Process(pid).memory_info().rss
    return resident, status.get("VmHWM", resident)


def unreclaimable(pid: int | None = None) -> int:
    """Return resident bytes less mapped files, which the kernel can drop under pressure."""
    status = proc_status(pid or "self")
    if "RssAnon" in status:
        return status["RssAnon"] + status["RssShmem"]
    return psutil.Process(pid).memory_info().rss


def reset_peak() -> bool:
    """Reset this process's high-water mark, and return whether the kernel allowed it."""
    try:
        with open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")
    except OSError:
        return False
    return True


def trim_heap() -> None:
    """Hand freed pages back to the kernel; glibc keeps them otherwise."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # musl has no malloc_trim
            ctypes.CDLL(None).malloc_trim(0)


class HeapTrimmer:
    """Call it between batches. It trims the heap if the process has grown by `slack` since the last trim.

    glibc often puts a batch's activations beside the freed ones of the last, and keeps both resident.
    """

    def __init__(self, slack: int) -> None:
        self._slack, self._trimmed_to = slack, unreclaimable()

    def __call__(self) -> None:
        if unreclaimable() > self._trimmed_to + self._slack:
            trim_heap()
            self._trimmed_to = unreclaimable()


class _HeapInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


def free_heap() -> int:
    """Return the bytes that glibc holds for reuse; 0 where it does not say."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if mallinfo is None:
        return 0
    mallinfo.restype = _HeapInfo
    return int(mallinfo().free)
