"""A sweep from start to end."""

import sys
from collections.abc import Iterator
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import joblib
import optuna
from pyarrow import fs

from bisweep.errors import SweepStopped
from bisweep.methods import UsageError
from bisweep.orchestrator.cli.console import announcement, make_console
from bisweep.orchestrator.cli.progress import Progress, displayed
from bisweep.orchestrator.execution import cluster
from bisweep.orchestrator.execution.queue import Dispatcher
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.plan import Plan, make_plan
from bisweep.orchestrator.record import manifest as folder
from bisweep.orchestrator.record.fairness import unequal_trials
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import digest
from bisweep.orchestrator.search import rounds as protocol
from bisweep.orchestrator.search.selection import select
from bisweep.orchestrator.tracking.store import (
    QUIET_MLFLOW,
    Store,
    check_answers,
    chosen_uri,
    without_password,
)
from bisweep.orchestrator.tracking.tracker import Tracker
from bisweep.orchestrator.training.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training.packing import Packer
from bisweep.orchestrator.training.single import local_device


def sweep(task: str, **options: Any) -> dict[str, Any]:
    """Search, select on validation 2, and score the winners on test; or resume doing so.

    Takes the fields of `Options`, and returns what `bisweep sweep --json` prints.
    """
    asked = Options(**options)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Whatever a library or a plugin prints must not end up inside --json's output.
    with cluster.environment(QUIET_MLFLOW), redirect_stdout(sys.stderr):
        plan = make_plan(task, asked)
        out = Path(asked.out or _default_folder(plan)).expanduser().resolve()
        uri = chosen_uri(asked.tracking_uri)
        manifest = _preflight(plan, asked, out, uri)
        with folder.locked(out):
            manifest = folder.reconcile(out, manifest)
            with closing(
                Ledger(out) if (out / folder.MANIFEST).exists() else _begin(out, manifest)
            ) as ledger:
                return _Sweep(plan, asked, Store(out, manifest, uri), ledger).run()


def _default_folder(plan: Plan) -> Path:
    """The same command finds the same folder, and so resumes."""
    return Path("sweeps") / f"{plan.task.name}-{plan.space}-{digest(plan.written())[:6]}"


def _preflight(plan: Plan, options: Options, out: Path, uri: str | None) -> folder.Manifest:
    """Every check that needs no writing."""
    folder.check_ours(out)
    cluster.check_reachable(options.address)
    if not options.address:
        local_device(options.device)
        if options.threads > (cores := joblib.cpu_count()):
            raise UsageError(f"--threads is {options.threads}, but this machine has {cores} cores")
    if options.storage:
        try:
            filesystem, root = open_storage(options.storage)
            filesystem.create_dir(root)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot use --storage {options.storage}: {error}") from None
    checksum = plan.task.prepare()
    if uri:
        check_answers(uri)
    command = options.command and without_password(options.command)
    return folder.Manifest(
        options.name or out.name, plan.written(), checksum, uri and without_password(uri), command
    )


def _begin(out: Path, manifest: folder.Manifest) -> Ledger:
    # The manifest comes first: it is what marks the folder as a sweep's.
    folder.write_manifest(out, manifest)
    return Ledger(out)


class _Sweep:
    def __init__(self, plan: Plan, options: Options, store: Store, ledger: Ledger) -> None:
        self.plan = plan
        self.options = options
        self.store = store
        self.ledger = ledger
        self.tracker = Tracker(store, ledger)

    def run(self) -> dict[str, Any]:
        out, console = self.store.folder, make_console(stderr=True)
        (out / folder.RESULT).unlink(missing_ok=True)
        folder.write_manifest(out, self.store.manifest)
        self._retry_failures()
        console.print(announcement(self.plan))
        for warning in unequal_trials(self.store.manifest.plan):
            console.print(f"warning: {warning}")
        ended = sum(run.role == "search" and run.status != "unfinished" for run in self.ledger.runs())
        console.print(f"Resuming {out}: {ended} are done" if self.ledger.runs() else f"Writing to {out}")

        try:
            with displayed(Progress(self.plan, self.ledger, self.tracker.delay), console):
                if self._has_work():
                    self._train()
                models = self.tracker.flush()
        except OSError as error:
            raise SweepStopped(str(error)) from error
        finally:
            self.tracker.close()
        summary = Results(out).summary(models)
        summary["warnings"] += dict.fromkeys(self.tracker.warnings)
        summary["tracking_uri"] = self.store.shown
        folder.write_json(out / folder.RESULT, {"format": folder.FORMAT, **summary})
        return summary

    def _retry_failures(self) -> None:
        failed = [run for run in self.ledger.runs() if run.status == "failed"]
        for run in failed:
            run.status, run.error, run.stop_reason = "unfinished", "", ""
        self.ledger.save(failed)

    def _has_work(self) -> bool:
        """Without any, Ray need not start."""
        return any(request.due for stages in self._phases() for stage in stages for request in stage)

    def _train(self) -> None:
        plan, options = self.plan, self.options
        filesystem, root = open_storage(options.storage or str(self.store.folder / "storage"))
        root = f"{root}/{self.store.manifest.id}"
        checkpoints = Checkpoints(filesystem, root)
        self.tracker.start()
        with cluster.connected(options) as environment:
            self.tracker.wait_until_open()
            # Ray must not be imported before `connected` has set its environment.
            from bisweep.orchestrator.execution.tune_runner import schedule
            from bisweep.orchestrator.execution.worker import Assignment

            packer = Packer(plan.task, plan.kinds(), cluster.find_placement(options))
            dispatcher = Dispatcher(self._phases(), self.ledger, packer, checkpoints, plan.task.criterion)
            checksum, seconds = self.store.manifest.data_checksum, options.checkpoint_seconds
            assignment = Assignment(
                plan.task, plan.kinds(), plan.budget, checksum, checkpoints, seconds, environment
            )
            if not dispatcher.finished:
                schedule(dispatcher, assignment, options, filesystem, root)
        if not dispatcher.finished:
            raise SweepStopped("Tune ended with work still to do")
        self._tidy(filesystem, root)

    def _phases(self) -> Iterator[list[protocol.Stage]]:
        yield [protocol.search(self.plan, group, self.ledger) for group in self.plan.groups]

        task, runs = self.plan.task, self.ledger.runs()
        winners = select(runs, self.tracker.scores(task.criterion), task.maximise)
        changed = []
        for run in runs:
            chosen = winners.get(run.group)
            if run.winner != bool(chosen and chosen.settings == run.settings):
                run.winner = not run.winner
                changed.append(run)
        self.ledger.save(changed)
        yield [
            protocol.finals(
                self.plan, [winners[name] for name in self.plan.groups if name in winners], self.ledger
            )
        ]

    def _tidy(self, filesystem: fs.FileSystem, root: str) -> None:
        """Checkpoints are of no more use, unless a failed run may be tried again."""
        if not any(run.status == "failed" for run in self.ledger.runs()):
            with suppress(OSError):
                filesystem.delete_dir(root)
                (self.store.folder / "storage").rmdir()
