"""Free text as features."""

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union

DIRECTIONS = 512
LONGEST_TEXT = 2000
FIT_TEXTS = 10_000


def text_features(columns: list[np.ndarray], most: int) -> np.ndarray:
    """Leading directions of the TF-IDF of each row's words and pieces of words, which suits any language."""
    index, texts = pd.factorize(
        pd.Series([" ".join(row)[:LONGEST_TEXT] for row in zip(*columns, strict=True)])
    )
    some = np.random.default_rng(0).permutation(texts)[:FIT_TEXTS]
    shared = {"sublinear_tf": True, "max_features": 15_000, "dtype": np.float32}
    counts = make_union(
        TfidfVectorizer(token_pattern=r"\w+|\S", **shared),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), **shared),
    )
    fitted = counts.fit_transform(some)
    reduction = TruncatedSVD(min(DIRECTIONS, most, *fitted.shape), n_iter=2, random_state=0).fit(fitted)
    transform = make_pipeline(counts, reduction).transform
    parts = [transform(texts[start : start + FIT_TEXTS]) for start in range(0, len(texts), FIT_TEXTS)]
    return np.concatenate(parts)[index] * np.float32(0.5**0.5)
