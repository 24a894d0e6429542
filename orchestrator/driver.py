"""A sweep from start to end: plan, check, open the folder, search, select, score on test."""

import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bisweep.errors import SweepStopped, UsageError, note
from bisweep.orchestrator.cli.console import announcement, make_console
from bisweep.orchestrator.cli.progress import Progress, WorkerOutput, displayed
from bisweep.orchestrator.execution import cluster
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.execution.shared_data import SharedData
from bisweep.orchestrator.planning.budget import FEW_CURVE_POINTS
from bisweep.orchestrator.planning.continuation import continued, default_folder
from bisweep.orchestrator.planning.options import Options, taking
from bisweep.orchestrator.planning.plan import Plan, make_plan
from bisweep.orchestrator.planning.plugins import plugin_folders
from bisweep.orchestrator.planning.preflight import check_machine, fetch_ahead, tried_out
from bisweep.orchestrator.record.caveats import unequal_trials
from bisweep.orchestrator.record.ledger import Ledger
from bisweep.orchestrator.record.manifest import (
    FORMAT,
    MANIFEST,
    RESULT,
    Manifest,
    check_ours,
    locked,
    write_json,
    write_manifest,
)
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.record.trial import CurvePoint, Run, Update
from bisweep.orchestrator.search import rounds
from bisweep.orchestrator.search.selection import select
from bisweep.orchestrator.search.study import open_journal, quiet_optuna
from bisweep.orchestrator.tracking.recovery import repair
from bisweep.orchestrator.tracking.store import Store, chosen_uri, quiet_mlflow, without_password
from bisweep.orchestrator.tracking.tracker import Tracker
from bisweep.orchestrator.training.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.training.loop import Setup
from bisweep.orchestrator.training.packing import Packer
from bisweep.tasks import Task


@taking(Options)
def sweep(task: str, options: Options) -> dict[str, Any]:
    """Search, select on validation 2, and score the winners on test; or resume doing so.

    The result is what `bisweep sweep --json` prints. The keywords are the command's flags, and
    `sampler`, `pruner` and `callbacks`.

    Args:
        task: A name in `TASKS`.
    """
    with quiet_libraries():
        return Sweep.checked(make_plan(task, options), options).run()


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Whatever a library or a plugin prints must not end up inside --json's output."""
    with quiet_mlflow(), quiet_optuna(), redirect_stdout(sys.stderr):
        yield


@dataclass(frozen=True)
class Sweep:
    plan: Plan
    options: Options
    out: Path
    #: As it would be for a new folder.
    manifest: Manifest

    @staticmethod
    def checked(plan: Plan, options: Options, *, leave_out: bool = False) -> "Sweep":
        """Makes every check that needs no writing. `leave_out` drops a method that cannot run on the task."""
        out = Path(options.out or default_folder(plan)).expanduser().resolve()
        check_ours(out)
        check_machine(options)
        checksum = plan.task.prepare()
        plan, warnings = tried_out(plan, leave_out)
        uri, command = (
            each and without_password(each) for each in (chosen_uri(options.tracking_uri), options.command)
        )
        lasting = {f"task.{index}": warning for index, warning in enumerate(warnings)}
        manifest = Manifest(
            options.name or out.name,
            plan.outline,
            checksum,
            uri,
            command,
            uuid.uuid4().hex,
            lasting_warnings=lasting,
        )
        checked = Sweep(plan, options, out, manifest)
        checked._continued()
        if plan.outline.seeds:
            fetch_ahead(plan)
        return checked

    def run(self, trials: Sequence[tuple[Run, list[CurvePoint]]] = ()) -> dict[str, Any]:
        """`trials` were run elsewhere, and take the place of the search."""
        with ExitStack() as stack:
            if self.options.address:  # a cluster that is not there must leave no folder behind
                stack.enter_context(cluster.connected(self.options))
            stack.enter_context(locked(self.out))
            manifest, notes = self._continued()
            if trials and any(group.edition for group in manifest.outline.groups.values()):
                raise UsageError("the method has changed since these trials ran; run the experiment again")
            for text in notes:
                note(text)
            store = Store(self.out, manifest, chosen_uri(self.options.tracking_uri))
            repairs = repair(store) if (self.out / MANIFEST).exists() else []
            store.check_writable()
            # The manifest comes first: it is what marks the folder as a sweep's.
            write_manifest(self.out, manifest)
            ledger = stack.enter_context(closing(Ledger(self.out)))
            plan = replace(self.plan, outline=manifest.outline)
            ledger.bring_up_to_date(plan.outline, plan.kinds())
            if trials and not ledger.runs():
                ledger.save([run for run, _ in trials], [Update(run.key, {}, curve) for run, curve in trials])
            return _Work(plan, self.options, store, ledger, self.manifest.data_checksum).run(repairs)

    def _continued(self) -> tuple[Manifest, list[str]]:
        if not (self.out / MANIFEST).exists():
            return self.manifest, []
        return continued(self.out, self.manifest, self.plan, self.options.keep_results)


class _Work:
    def __init__(
        self, plan: Plan, options: Options, store: Store, ledger: Ledger, data_checksum: str
    ) -> None:
        self.plan = plan
        self.options = options
        self.store = store
        self.ledger = ledger
        self.data_checksum = data_checksum
        self.tracker = Tracker(store, ledger)
        self.console = make_console(stderr=True)
        self.journal = open_journal(store.folder)

    def run(self, repairs: list[str]) -> dict[str, Any]:
        out = self.store.folder
        self._announce(repairs)
        try:
            with displayed(Progress(self.plan, self.ledger, self.tracker.delay), self.console):
                if self._has_work():
                    (out / RESULT).unlink(missing_ok=True)
                    self._train()
                models = self.tracker.flush()
        except OSError as error:
            raise SweepStopped(str(error)) from error
        finally:
            self.tracker.close()
        summary = Results(out).summary(models)
        summary["warnings"] += dict.fromkeys(repairs + self.tracker.warnings)
        summary["tracking_uri"] = self.store.shown
        write_json(out / RESULT, {"format": FORMAT, **summary})
        return summary

    def _announce(self, repairs: list[str]) -> None:
        out, runs = self.store.folder, self.ledger.runs()
        self.console.print(announcement(self.plan))
        for method, reason in self.plan.outline.left_out.items():
            self.console.print(f"{method} is left out: {reason}")
        for warning in repairs + unequal_trials(self.plan.outline):
            self.console.print(f"warning: {warning}")
        ended = sum(run.role == "search" and run.status != "unfinished" for run in runs)
        self.console.print(f"Resuming {out}: {ended} are done" if runs else f"Writing to {out}")

    def _has_work(self) -> bool:
        """Without any, Ray need not start."""
        return any(job.due() for stages in self._phases() for stage in stages for job in stage)

    def _train(self) -> None:
        plan, options = self.plan, self.options
        filesystem, root = open_storage(options.storage or str(self.store.folder / "storage"))
        checkpoints = Checkpoints(filesystem, f"{root}/{self.store.manifest.id}")
        files = fetch_ahead(plan, quiet=True) if options.address and options.storage else []
        data = SharedData.sent(filesystem, f"{checkpoints.root}/data", files)
        with cluster.connected(options, meanwhile=self.tracker.start) as environment:
            self.tracker.wait_until_open()
            # Ray must not be imported before `connected` has set its environment.
            from bisweep.orchestrator.execution.tune_runner import run_jobs

            packer = Packer(plan.task, plan.kinds(), cluster.find_placement(options, plan.task))
            queue = JobQueue(self._phases(), self.ledger, packer, checkpoints, plan.task.criterion)
            if plan.outline.seeds and type(plan.task).predictor is not Task.predictor:
                self.tracker.expect_models()
            setup = Setup(
                plan.task,
                plan.kinds(),
                plan.budget,
                checkpoints=checkpoints,
                checkpoint_seconds=options.checkpoint_seconds,
                trial_points=FEW_CURVE_POINTS if plan.outline.confirm else None,
                data_checksum=self.data_checksum,
                receive_data=data.receive,
                environment=environment,
                import_folders=plugin_folders(),
            )
            if not queue.finished:
                run_jobs(queue, setup, options, WorkerOutput(self.store.folder, self.console).show)
        if not queue.finished:
            raise SweepStopped("Tune ended with work still to do")
        # Checkpoints are of no more use, unless a failed run may be tried again.
        if not any(run.status == "failed" for run in self.ledger.runs()):
            with suppress(OSError):
                filesystem.delete_dir(checkpoints.root)
                (self.store.folder / "storage").rmdir()

    def _phases(self) -> Iterator[list[rounds.Stage]]:
        plan, ledger = self.plan, self.ledger
        yield [rounds.search(plan, group, ledger, self.journal, self.options) for group in plan.spaces]
        winners = select(ledger.runs(), self.tracker.scores(plan.task.criterion), plan.outline)
        ledger.mark_winners(winners)
        yield [rounds.finals(plan, [winners[group] for group in plan.spaces if group in winners], ledger)]
