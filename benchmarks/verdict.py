"""How often does `compare` call an equal method behind, and how often does it find a real gap?

Unchanged copies of a few methods are searched for real, on each data seed. Verdicts are then drawn from those
searches: each simulated method takes, on each seed, the test score of a random copy, and goes through the
looks as it would in `compare`. The searches are kept under --out, so a repeated command goes on from them.

    python benchmarks/verdict.py
"""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from untracked import carry_out

from bisweep.methods import METHODS
from bisweep.orchestrator.analysis.ranking import rank
from bisweep.orchestrator.analysis.searches import searches_of, test_keys, usual_measure
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.model.spec import ADAPTIVE_LOOKS, Look
from bisweep.orchestrator.planning.plan import make_plan

CASES = ["cleaning-digits:bome,aid_cg:100", "quadratic:bome,aid_cg:50", "learned-features:bome:20"]
PLUGINS = [str(Path(__file__).parents[1] / "examples" / "learned_features.py")]
GAPS = (0.1, 0.2, 0.4)


def search_copy(task: str, method: str, cost: float, trials: int | None, copy: int, searches: int) -> dict:
    """The test score of each search of a copy. Its name alone makes its searches differ from another's."""
    name = f"{method}_copy_{copy}"
    if name not in METHODS:
        METHODS.register(name)(dataclass(frozen=True)(type(name, (METHODS[method],), {})))
    options = Options(
        methods=[name], cost=cost, trials=trials, searches=searches, seeds=1, controls=False, plugins=PLUGINS
    )
    started = time.process_time()
    with TemporaryDirectory() as folder:
        results = carry_out(make_plan(task, options, comparing=True), Path(folder))
        spec, runs = results.spec, results.runs
    key = usual_measure(spec, test_keys(spec, runs))
    floor = spec.display.score(key).floor or 0
    scores = [max(search.score(key), floor) for search in searches_of(runs, {name: searches})[name]]
    return {"scores": scores, "trials": spec.trials, "seconds": (time.process_time() - started) / searches}


def verdict(scores: np.ndarray, looks: Sequence[Look]) -> tuple[set[int], float]:
    """The methods that are called behind, and the mean number of searches. `scores` is methods × searches."""
    counts, in_doubt = {}, list(range(len(scores)))
    for look in looks:
        counts |= dict.fromkeys(in_doubt, look.searches)
        ranking = rank({str(method): scores[method, :count] for method, count in counts.items()}, looks)
        if len(in_doubt := [int(method) for method in ranking.in_doubt()]) < 2:
            break
    return set(counts) - set(in_doubt), float(np.mean(list(counts.values())))


def draw(pools: Sequence[np.ndarray], methods: int, random: np.random.Generator) -> np.ndarray:
    """Scores of equal methods, which take turns at being copies from each pool of copies × seeds."""
    seeds = random.permutation(pools[0].shape[1])
    chosen = (pools[method % len(pools)] for method in range(methods))
    return np.array([pool[random.integers(len(pool), size=len(seeds)), seeds] for pool in chosen])


def resampled(pools: Sequence[np.ndarray], looks: Sequence[Look], verdicts: int) -> dict[str, float]:
    """The percentage of false calls among equal methods, and of found gaps where one of two is worse."""
    # Level on each seed, so that copies of different methods are equal in all but their noise.
    logs = [np.log(pool) - np.log(pool).mean(axis=0) for pool in pools]
    # Deviations from a sample's own mean are too small by this factor.
    pools = [np.exp(log * np.sqrt(len(log) / (len(log) - 1))) for log in logs]
    random, figures = np.random.default_rng(0), {}
    for methods in (2, 5, 24):
        calls = [bool(verdict(draw(pools, methods, random), looks)[0]) for _ in range(verdicts)]
        figures[f"false, of {methods}"] = 100 * np.mean(calls)
    for gap in GAPS:
        outcomes = [verdict(draw(pools, 2, random) * [[1], [1 + gap]], looks) for _ in range(verdicts)]
        figures[f"found {gap:.0%}"] = 100 * np.mean([1 in behind for behind, _ in outcomes])
        if gap == 0.2:
            figures["searches"] = np.mean([searches for _, searches in outcomes])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="TASK:METHODS:PASSES")
    parser.add_argument("--trials", type=int, help="of one search; by default, as in compare")
    parser.add_argument("--looks", nargs="+", metavar="SEARCHES:ALPHA", help="by default, as in compare")
    parser.add_argument("--copies", type=int, default=3)
    parser.add_argument("--verdicts", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("sweeps/verdict"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    given = (look.split(":") for look in arguments.looks or ())
    looks = [Look(int(searches), float(alpha)) for searches, alpha in given] or ADAPTIVE_LOOKS

    def kept(task: str, method: str, cost: str, copy: int) -> dict:
        path = arguments.out / f"{task}-{method}-{cost}-{arguments.trials}-{copy}.json"
        if not path.exists():
            found = search_copy(task, method, float(cost), arguments.trials, copy, looks[-1].searches)
            path.write_text(json.dumps(found))
        return json.loads(path.read_text())

    rows = {}
    for task, methods, cost in (case.split(":") for case in arguments.cases):
        pools = []
        for method in methods.split(","):
            copies = [kept(task, method, cost, copy) for copy in range(arguments.copies)]
            pools.append(pool := np.array([copy["scores"] for copy in copies]))
            rows[task, method] = resampled([pool], looks, arguments.verdicts) | {
                "deviation": 100 * np.sqrt(np.log(pool).var(axis=0, ddof=1).mean()),
                "mean": np.exp(np.log(pool).mean()),
                "seconds a search": np.mean([copy["seconds"] for copy in copies]),
            }
        if len(pools) > 1:
            rows[task, "mixed"] = resampled(pools, looks, arguments.verdicts)
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3g}".format, na_rep=""))


if __name__ == "__main__":
    main()
