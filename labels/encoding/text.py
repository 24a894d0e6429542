"""Free text as features."""

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_union

DIRECTIONS, LONGEST_TEXT, FIT_TEXTS = 512, 2000, 10_000


def text_features(columns: list[np.ndarray], most: int) -> np.ndarray:
    """Leading directions of the TF-IDF of each row's words and pieces of words, which suits any language."""
    joined = [" ".join(row)[:LONGEST_TEXT] for row in zip(*columns, strict=True)]
    index, texts = pd.factorize(np.array(joined, dtype=object))
    some = np.random.default_rng(0).permutation(texts)[:FIT_TEXTS]
    shared = {"sublinear_tf": True, "max_features": 15_000, "dtype": np.float32}
    counts = make_union(
        TfidfVectorizer(token_pattern=r"\w+|\S", **shared),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), **shared),
    )
    fitted = counts.fit_transform(some)
    reduction = TruncatedSVD(min(DIRECTIONS, most, *fitted.shape), n_iter=2, random_state=0).fit(fitted)
    parts = np.array_split(texts, len(texts) // FIT_TEXTS + 1)
    return np.concatenate([reduction.transform(counts.transform(part)) for part in parts])[index] / 2**0.5
