"""Logs of what a model saw and said: a fair sample in a byte budget, or every row on disk."""

from nbutils.logs._bounded import BoundedLog
from nbutils.logs._disk import DiskLog, read_log
from nbutils.logs._egg import EggStrategy
from nbutils.logs._policies import Balanced, Bernoulli, EveryNth, TopK, Uniform, Weighted
from nbutils.logs._rows import Rows

__all__ = [
    "Balanced",
    "Bernoulli",
    "BoundedLog",
    "DiskLog",
    "EggStrategy",
    "EveryNth",
    "Rows",
    "TopK",
    "Uniform",
    "Weighted",
    "read_log",
]
