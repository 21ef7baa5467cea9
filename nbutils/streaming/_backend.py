"""Chooses between the CPU kernels and the blocked torch path."""

from torch import Tensor

# Tests empty this to run the torch path on the CPU.
KERNEL_DEVICES = {"cpu"}


def has_kernels(x: Tensor) -> bool:
    return x.device.type in KERNEL_DEVICES
