"""Rows that stand more than once. Holding a row out does nothing while its copy vouches for its label."""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

#: A near copy is this many times nearer than the row's twentieth neighbour.
NEIGHBOURS, CLOSENESS = 20, 3
#: Rows are compared within slices of this size, cut along the widest direction.
SLICE_ROWS = 2048


def originals(features: Tensor, labels: Tensor, seed: int) -> Tensor:
    """For each row, the first of its copies and near copies, if they all have one label; else itself."""
    own = np.arange(len(labels))
    if len(own) < 2:
        return torch.from_numpy(own)
    some = np.random.default_rng(seed).permuted(features[:SLICE_ROWS].numpy(), axis=0)
    if len(np.unique(some, axis=0)) < 0.9 * len(some):
        # Rows are equal even with each column shuffled: it is chance, and each label is evidence.
        return torch.from_numpy(own)
    widest = features[:SLICE_ROWS].var(dim=0).argmax()
    pairs = []
    for rows in features[:, widest].argsort(stable=True).tensor_split(-(-len(own) // SLICE_ROWS)):
        distances = torch.cdist(features[rows].double(), features[rows].double())
        reach = distances.topk(min(NEIGHBOURS, len(rows) // 8 + 1), largest=False).values[:, -1] / CLOSENESS
        pairs.append(rows[(distances <= torch.minimum(reach, reach[:, None]) + 1e-6).nonzero()])
    ends = torch.cat(pairs).T.numpy()
    graph = scipy.sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(own),) * 2)
    group = connected_components(graph, directed=False)[1]
    first = np.unique(group, return_index=True)[1][group]
    disputed = np.isin(group, group[(labels != labels[first]).numpy()])
    return torch.from_numpy(np.where(disputed, own, first))
