import subprocess

import numpy as np
import pytest
import torch
from support import MiB

from nbutils.memory import Outcome, explain

GiB = 2**30


def cuda(asked, free, allocated, idle):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total capacity "
        f"of 24.00 GiB of which {free} is free. Of the allocated memory {allocated} is allocated by "
        f"PyTorch, and {idle} is reserved by PyTorch but unallocated."
    )


@pytest.mark.parametrize(
    ("given", "requested", "cause"),
    [
        (cuda("20.00 MiB", "6.00 MiB", "23.10 GiB", "30.00 MiB"), 20 * MiB, "steady growth"),
        (cuda("6.00 GiB", "2.00 GiB", "21.00 GiB", "512.00 MiB"), 6 * GiB, "batch too large"),
        (cuda("1.00 GiB", "0 bytes", "15.00 GiB", "8.50 GiB"), GiB, "fragmentation"),
        (cuda("512.00 GiB", "20.00 GiB", "3.00 GiB", "1.00 MiB"), 512 * GiB, "one absurd request"),
        (cuda("64.00 MiB", "8.00 MiB", "1.00 GiB", "1.00 MiB"), 64 * MiB, "another process"),
        (
            cuda("6.00 GiB", "2.00 GiB", "21.00 GiB", "1 MiB").replace(" ", "\n\x1b[0m "),
            6 * GiB,
            "batch too large",
        ),
        (
            "RuntimeError: HIP out of memory. Tried to allocate 1.00 GiB (GPU 0; 12.00 GiB total capacity; "
            "6.00 GiB already allocated; 100.00 MiB free; 11.00 GiB reserved in total by PyTorch)",
            GiB,
            "fragmentation",
        ),
        (
            "RuntimeError: MPS backend out of memory (MPS allocated: 17.00 GB, other allocations: 1.00 GB, "
            "max allowed: 18.13 GB). Tried to allocate 256.00 MB on private pool.",
            256 * MiB,
            "steady growth",
        ),
        (
            "DefaultCPUAllocator: not enough memory: you tried to allocate 8589934592 bytes.",
            8 * GiB,
            "batch too large",
        ),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes.", 1024, "steady growth"),
        (
            "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 149. GiB for",
            149 * GiB,
            "one absurd request",
        ),
        ("RuntimeError: CUDA error: out of memory", None, "unknown"),
        (MemoryError(), None, "unknown"),
        (
            "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.",
            None,
            "worker shared memory",
        ),
        ("unable to write to file </torch_1_2>: No space left on device (28)", None, "worker shared memory"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. "), None, "steady growth"),
    ],
)
def test_messages_of_each_backend(given, requested, cause):
    found = explain(given)
    assert (found.is_oom, found.requested, found.cause) == (True, requested, cause)
    assert found.advice and found.notebook in str(found)


@pytest.mark.parametrize(
    "given",
    [
        *(
            "Killed",
            "killed",
            b"Killed\n",
            "epoch 3\nKilled",
            "run.sh: line 3: 4242 Killed   python train.py",
        ),
        *(137, -9, "137", "exit 137", "Process finished with exit code 137", "exitcode  : -9 (pid: 1)"),
        "slurmstepd: error: Detected 1 oom_kill event in StepId=1.batch.",
        subprocess.CalledProcessError(137, "train"),
        Outcome("killed", error="Killed: the process grew past its limit of 1 GiB"),
    ],
)
def test_a_kill(given):
    found = explain(given)
    assert (found.is_oom, found.requested, found.notebook) == (True, None, "06_find_your_leak")


def test_real_exceptions():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**50)
    assert (explain(caught.value).requested, explain(caught.value).cause) == (2**52, "one absurd request")
    with pytest.raises(MemoryError) as caught:
        np.histogram(np.r_[np.linspace(0, 1e-15, 999), 5], "fd")
    assert "add_histogram" in explain(caught.value).advice


@pytest.mark.parametrize(
    "given",
    [
        *(
            "",
            "hello",
            0,
            1,
            "step 137 done",
            "exit code 1370",
            RuntimeError(12),
            KeyError("CUDA out of memory"),
        ),
        "KeyError: 'CUDA out of memory'",
        '    if "CUDA out of memory" in str(e):\nValueError: shapes do not match',
        "    except MemoryError:\nTypeError: no",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "9" * 10**6,
    ],
    ids=lambda given: str(given)[:30],
)
def test_it_says_when_it_does_not_know(given):
    found = explain(given)
    assert (found.is_oom, found.cause, found.notebook) == (False, "not an OOM", None)
