"""Statistics of data that does not fit in memory: each reads its input a block at a time."""

from nbutils.streaming._channel_stats import channel_mean_std
from nbutils.streaming._moments import RunningMoments

__all__ = ["RunningMoments", "channel_mean_std"]
