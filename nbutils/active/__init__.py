"""Active learning on a pool of any size: uncertainty scores, BatchBALD, and sampling and index helpers."""

from nbutils.active._batchbald import Selection, batchbald
from nbutils.active._indices import (
    get_balanced_sample_indices,
    get_base_indices,
    get_subset_base_indices,
    partition_dataset,
)
from nbutils.active._scores import batch_jsd, entropy, logit_mean, mean_stddev, mutual_information
from nbutils.active._tensors import batch_multi_choices, gather_expand, split_tensors

__all__ = [
    "Selection",
    "batch_jsd",
    "batch_multi_choices",
    "batchbald",
    "entropy",
    "gather_expand",
    "get_balanced_sample_indices",
    "get_base_indices",
    "get_subset_base_indices",
    "logit_mean",
    "mean_stddev",
    "mutual_information",
    "partition_dataset",
    "split_tensors",
]
