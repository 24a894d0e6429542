"""What MLflow costs a trial: in the folder's own store, against the same runs sent through its client.

python benchmarks/tracking.py
"""

import argparse
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from untracked import carry_out

from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking.mirror import Mirror
from bisweep.orchestrator.tracking.store import Store, quiet_mlflow


def milliseconds_per_run(store: Store) -> float:
    """The time to store a run, and to read it back for selection."""
    with closing(Ledger(store.folder)) as ledger, quiet_mlflow():
        mirror = Mirror(store, ledger, [])
        began = time.perf_counter()
        mirror.catch_up(everything=True)
        mirror.scores()
        return 1000 * (time.perf_counter() - began) / len(ledger.runs())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=96)
    options = Options(methods=["bome"], cost=100, trials=parser.parse_args().trials, searches=4, seeds=0)
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary).resolve()
        spec = carry_out(make_plan("cleaning-digits", options, comparing=True), folder).spec
        uri = f"sqlite:///{folder / 'named.db'}"  # a store that the user names is left to the client
        client = milliseconds_per_run(Store(folder, replace(spec, tracking_uri=uri), uri))
        own = milliseconds_per_run(Store(folder, spec))
    print(f"The client takes {client:.1f} ms a run, and bisweep {own:.1f} ms: {client / own:.0f} times less")


if __name__ == "__main__":
    main()
