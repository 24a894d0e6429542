"""Tables whose wrong labels are known, for `labels.py`. docs/wrong-labels.md names the real ones' sources."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import train_test_split

from bisweep.tasks import TASKS

IMAGE_SETS, TABLE_SETS = ("mnist", "fashion"), ("breast_cancer", "wine")
CELLS = [(kind, rate) for kind in ("uniform", "similar") for rate in (0.05, 0.2, 0.5)]
#: The small sets have only a handful of wrong rows at 5%, so their figures are means over this many draws.
TABLE_DRAWS = 3
CIFAR_ROWS, CIFAR_TRUSTED = 10_000, 1000


@dataclass(frozen=True)
class Sample:
    #: The doubtful rows and then the trusted ones, as `clean` gets them; and the true labels of all.
    rows: np.ndarray | pd.DataFrame
    truth: np.ndarray
    #: The doubtful rows' labels, by the kind of mistake that they hold.
    given: dict[str, np.ndarray]
    #: The same rows as features for the rivals, in two ways.
    views: list

    @property
    def doubtful(self) -> int:
        return len(next(iter(self.given.values())))


def images(name: str) -> tuple[np.ndarray, np.ndarray]:
    pool = TASKS[f"cleaning-{name}"]().pool()
    return pool.features.numpy(), pool.labels.numpy()


def corrupt(scaled: np.ndarray, truth: np.ndarray, kind: str, rate: float, seed: int) -> np.ndarray:
    """Labels of which some are redrawn from all classes, or moved to the class with the nearest mean."""
    random, classes = np.random.default_rng(seed), truth.max() + 1
    chosen = random.permutation(len(truth)) < round(rate * len(truth))
    if kind == "uniform":
        return np.where(chosen, random.integers(classes, size=len(truth)), truth)
    means = np.stack([scaled[truth == label].mean(axis=0) for label in range(classes)])
    distances = np.linalg.norm(means[:, None] - means, axis=2) + np.diag(np.full(classes, np.inf))
    # Swapping two classes both ways would be uniform noise again, so only the first one moves.
    nearest = distances.argmin(axis=1) if classes > 2 else np.array([1, 1])
    return np.where(chosen, nearest[truth], truth)


def number_views(scaled: np.ndarray) -> list:
    kernel = Nystroem(gamma=1 / scaled.var(axis=0).sum(), n_components=min(1200, len(scaled)), random_state=0)
    return [view - view.mean(axis=0) for view in (scaled, kernel.fit_transform(scaled))]


def redrawn(name: str) -> Iterator[Sample]:
    if name in IMAGE_SETS:
        pixels, labels = images(name)
        splits = [train_test_split(pixels[:10000], labels[:10000], test_size=5000, random_state=0)]
    else:
        table, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        options = {"test_size": 0.2, "stratify": labels}
        splits = [
            train_test_split(table, labels, random_state=seed, **options) for seed in range(TABLE_DRAWS)
        ]
    for seed, (doubtful, trusted, truth, checked) in enumerate(splits):
        scale = np.float32(255) if name in IMAGE_SETS else doubtful.std(axis=0)
        given = {
            f"{rate:.0%} {kind}": corrupt(doubtful / scale, truth, kind, rate, seed) for kind, rate in CELLS
        }
        rows = np.concatenate([doubtful, trusted])
        yield Sample(rows, np.append(truth, checked), {"none": truth, **given}, number_views(rows / scale))


def numeric(rows: np.ndarray, truth: np.ndarray, given: dict[str, np.ndarray]) -> Sample:
    doubtful = len(next(iter(given.values())))
    return Sample(rows, truth, {"none": truth[:doubtful], **given}, number_views(rows / rows.std(axis=0)))


def texts(doubtful: pd.DataFrame, trusted: pd.DataFrame, given: dict[str, pd.Series]) -> Sample:
    """A sample of texts, from frames that have `text` and the true `label`."""
    both = pd.concat([doubtful, trusted], ignore_index=True)
    truth, names = pd.factorize(both["label"], sort=True)
    pieces = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), min_df=2, sublinear_tf=True)
    reduced = TruncatedSVD(512, n_iter=2, random_state=0).fit_transform(pieces.fit_transform(both["text"]))
    views = [TfidfVectorizer(min_df=2).fit_transform(both["text"]), reduced]
    numbered = {kind: names.get_indexer(labels[: len(doubtful)]) for kind, labels in given.items()}
    return Sample(both[["text"]], truth, {"none": truth[: len(doubtful)], **numbered}, views)


def crowd(answers: pd.Series) -> dict[str, np.ndarray]:
    """One label for each item, in two ways. `answers` is indexed by item; chance picks, and breaks ties."""
    by_item = answers.sample(frac=1, random_state=0).groupby(level=0)
    majority = by_item.agg(lambda labels: Counter(labels).most_common(1)[0][0])
    return {"majority": majority.to_numpy(), "one person": by_item.first().to_numpy()}


def vote(path: Path, sentences: pd.Series) -> pd.Series:
    """The class that most of the matching rules name; where none matches, the commonest such class."""
    rules = [line.split("\t")[:2] for line in path.read_text(encoding="latin-1").splitlines()]
    votes = pd.DataFrame([[bool(re.search(rule, text)) for _, rule in rules] for text in sentences])
    votes = votes.T.groupby([name for name, _ in rules]).sum().T
    winners = votes.idxmax(axis=1).where(votes.any(axis=1))
    return winners.fillna(winners.mode()[0])


def cifar10n(folder: Path) -> Sample:
    stored = np.load(folder / "cifar10n.npz")
    rows, truth = (stored[key][: CIFAR_ROWS + CIFAR_TRUSTED] for key in ("features", "clean_label"))
    keys = {"majority": "aggre_label", "one person": "random_label1", "worst": "worse_label"}
    return numeric(rows, truth, {kind: stored[key][:CIFAR_ROWS] for kind, key in keys.items()})


def titles(language: str, folder: Path) -> Sample:
    doubtful, trusted, given = (
        pd.read_csv(folder / language / f"{part}.tsv", sep="\t").rename(columns={"news_title": "text"})
        for part in ("train_clean", "dev", "train_clean_noisy_labels")
    )
    return texts(doubtful, trusted, {"rules": given["label"]})


def sms(folder: Path) -> Sample:
    paths = (folder / "SMS" / f"{part}.csv" for part in ("train", "valid"))
    doubtful, trusted = (pd.read_csv(path, names=["label", "text"], header=0) for path in paths)
    return texts(doubtful, trusted, {"rules": vote(folder / "SMS" / "rule.txt", doubtful["text"])})


def trec(folder: Path) -> Sample:
    def questions(part: str) -> pd.DataFrame:
        lines = (folder / "TREC" / f"{part}.txt").read_text(encoding="latin-1").splitlines()
        return pd.DataFrame([{"label": line[:3], "text": line.partition(":")[2]} for line in lines])

    doubtful, trusted = questions("train"), questions("valid")
    return texts(doubtful, trusted, {"rules": vote(folder / "TREC" / "rule.txt", doubtful["text"]).str[:3]})


def music(folder: Path) -> Sample:
    answers, trusted = (
        pd.read_csv(folder / "music" / f"music_genre_{part}.csv", index_col="id")
        for part in ("mturk", "test")
    )
    tracks = pd.concat([answers.groupby(level=0).first(), trusted]).filter(like="feature")
    truth, genres = pd.factorize(tracks.index.str.partition(".").get_level_values(0), sort=True)
    given = {kind: genres.get_indexer(labels) for kind, labels in crowd(answers["class"]).items()}
    return numeric(tracks.to_numpy(), truth, given)


def news(folder: Path) -> Sample:
    articles = pd.read_csv(folder / "news" / "samples10000valMed.csv").sample(frac=1, random_state=0)
    true = articles.assign(label=articles["gt"])
    return texts(true[:-500], true[-500:], {"one person": articles["label"]})


def labelme(folder: Path) -> Sample:
    folder /= "LabelMe"
    truth = np.concatenate([np.loadtxt(folder / f"labels_{part}.txt", int) for part in ("train", "valid")])
    answers = pd.DataFrame(np.loadtxt(folder / "answers.txt", int)).stack()
    return numeric(np.load(folder / "features.npy"), truth, crowd(answers[answers >= 0]))


def movies(folder: Path) -> Sample:
    doubtful, trusted, given = (
        pd.read_csv(folder / "movies" / f"{part}.csv").rename(columns={"gold_label": "label"})
        for part in ("gold_train", "gold_val", "MV_train")
    )
    return texts(doubtful, trusted, {"majority": given["crowd_label"]})


def amazon(folder: Path) -> Sample:
    answers = pd.read_csv(folder / "amazon" / "crowd_answers.csv", index_col="question")
    reviews = answers.groupby(level=0).first().rename(columns={"gold_label": "label"})
    return texts(reviews[:-150], reviews[-150:], crowd(answers["crowd_label"]))


#: The sets with real mistakes. The first three are held out: no choice in `clean` may rest on them.
REAL_SETS: dict[str, Callable[[Path], Sample]] = {
    **{load.__name__: load for load in (labelme, movies, amazon, music, news, cifar10n, sms, trec)},
    **{language: partial(titles, language) for language in ("hausa", "yoruba")},
}
