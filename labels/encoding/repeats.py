"""What a table says twice. Holding a label out does nothing while a copy of it, or of its row, vouches."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse.csgraph
import torch
from scipy.spatial import KDTree
from torch import Tensor

from bisweep.labels.encoding.cells import words

#: Departures from the label, as a share of the cells that lack a column's commonest value. With few, it is a
#: copy unless the other columns side with it; with some, only if they side with the label.
FEW_DEPARTURES, SOME_DEPARTURES, ROWS_LOOKED_AT = 0.04, 0.15, 5000
#: A trusted row whose numbers were rounded is this many times nearer to its own row than to the next.
NEARNESS = 20
#: A near copy is this many times nearer than the row's twentieth neighbour.
NEIGHBOURS, CLOSENESS = 20, 3
#: Rows are compared within slices of this size, cut along the widest direction.
SLICE_ROWS = 2048


def label_copies(columns: dict[str, pa.Array], given: np.ndarray, blocks: dict, missing: frozenset) -> list:
    """The keys of the columns that the label all but dictates. `blocks` has every column's features."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(given >= 0))[:ROWS_LOOKED_AT]
    labels, suspects = pd.Series(given[rows]), {}
    for key, cells in columns.items():
        if len(cells.take(rows).unique()) <= 2 * given.max() + 20:
            values = pd.Series(words([cells.take(rows)])).mask(lambda values: values.isin(missing))
            dictated = labels.map(dict(values.groupby(labels).value_counts().sort_values().index))
            departs = values.notna() & (values != dictated)
            if departs.sum() < SOME_DEPARTURES * (varied := values.count() - values.value_counts().max()):
                suspects[key] = values, departs, 2 if departs.sum() <= FEW_DEPARTURES * varied else -2
    witnesses = [block[rows] for key, block in blocks.items() if suspects and key not in suspects]
    others = pd.DataFrame(np.hstack([np.zeros((len(rows), 1)), *witnesses]))

    def is_copy(values: pd.Series, departs: pd.Series, most_z: float) -> bool:
        """A sign test of whether departing rows look more like the rows with their label or their value."""
        means = (others[~departs].groupby(by).mean().reindex(by[departs]) for by in (labels, values))
        to_label, to_value = (np.linalg.norm(others[departs] - mean.to_numpy(), axis=1) for mean in means)
        return np.nansum(np.sign(to_label - to_value)) <= most_z * departs.sum() ** 0.5

    return [key for key, suspect in suspects.items() if is_copy(*suspect)]


def find_twins(features: np.ndarray, identifiers: Iterable[np.ndarray], truth: np.ndarray) -> np.ndarray:
    """For each doubtful row, its place among the trusted rows, which come last in `features`; or else -1."""
    rows = len(features) - len(truth)
    values = pd.util.hash_pandas_object(pd.DataFrame(features, copy=False), index=False).to_numpy(copy=True)
    first = np.unique(values[:rows], return_index=True)[1]
    sketch = features @ np.random.default_rng(0).normal(size=(features.shape[1], 6)).astype(np.float32)
    distances, nearest = KDTree(sketch[first]).query(sketch[rows:], k=2)
    if (near := NEARNESS * distances[:, 0] <= distances[:, 1]).mean() > 0.5:
        values[rows:][near] = values[first[nearest[near, 0]]]
    # Two files may number their rows apart; identifiers are needed only where features repeat.
    for columns in ([values], [values, *identifiers]):
        prints = pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(columns))), index=False).to_numpy()
        distinct = len(pd.unique(prints[:rows])) / rows
        # Where many rows repeat, an equal row may be another one. Chance would not match every trusted row.
        if distinct >= 0.98 or (distinct > 0.5 and np.isin(prints[rows:], prints[:rows]).all()):
            verdicts = pd.Series(truth).groupby(prints[rows:]).agg(["idxmin", "nunique"])
            agreed = verdicts["idxmin"][verdicts["nunique"] == 1]
            return agreed.reindex(prints[:rows], fill_value=-1).to_numpy()
    return np.full(rows, -1)


def originals(features: Tensor, labels: Tensor, seed: int) -> Tensor:
    """For each row, the first of its copies and near copies, if they all have one label; else itself."""
    own = np.arange(len(labels))
    some = np.random.default_rng(seed).permuted(features[:SLICE_ROWS].numpy(), axis=0)
    if len(own) < 2 or len(np.unique(some, axis=0)) < 0.9 * len(some):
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
    group = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    first = np.unique(group, return_index=True)[1][group]
    disputed = np.isin(group, group[(labels != labels[first]).numpy()])
    return torch.from_numpy(np.where(disputed, own, first))
