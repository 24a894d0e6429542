"""A sweep from start to end: plan, check, open the folder, search, select, score on test."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bisweep.errors import SweepStopped, UsageError
from bisweep.log import logger, note
from bisweep.orchestrator.analysis.caveats import unequal_trials
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.searches import in_doubt
from bisweep.orchestrator.analysis.summary import summary
from bisweep.orchestrator.codehash.probe import METHOD_STEPS, method_probe, task_evidence
from bisweep.orchestrator.commands.compiling import choose_for
from bisweep.orchestrator.commands.progress import Progress, WorkerOutput, announcement
from bisweep.orchestrator.execution.executor import Executor
from bisweep.orchestrator.execution.local import LocalExecutor
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.execution.ray_cluster import RayExecutor
from bisweep.orchestrator.model.options import Options, options_as_keywords
from bisweep.orchestrator.model.run import CurvePoint, Run, Update
from bisweep.orchestrator.model.spec import FORMAT
from bisweep.orchestrator.planning.plan import Plan, make_plan
from bisweep.orchestrator.planning.preflight import drop_unsupported_methods, fetch_ahead
from bisweep.orchestrator.planning.resume import default_folder, merge_with_stored, reopen_runs, stored_spec
from bisweep.orchestrator.search.protocol import Protocol, setup_for
from bisweep.orchestrator.search.study import export_studies, quiet_optuna
from bisweep.orchestrator.store.checkpoints import Checkpoints, open_storage
from bisweep.orchestrator.store.folder import RESULT, SPEC, check_ours, locked, write_json, write_spec
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.store.secrets import public_command, public_uri, redacted
from bisweep.orchestrator.store.upgrade import upgrade_ledger
from bisweep.orchestrator.tracking.recovery import repair
from bisweep.orchestrator.tracking.store import Store, check_answers, check_sqlite, named_uri, quiet_mlflow
from bisweep.orchestrator.tracking.tracker import Tracker
from bisweep.orchestrator.training.packing import Packer
from bisweep.registry import is_built_in
from bisweep.tasks import DataError, Task

EXECUTORS: dict[str, type[Executor]] = {"ray": RayExecutor, "local": LocalExecutor}


@options_as_keywords(Options)
def sweep(task: str, options: Options) -> dict[str, Any]:
    """Search, select on validation 2, and score the winners on test; or resume doing so.

    The result is what `bisweep sweep --json` prints. The keywords are the command's flags, and
    `sampler`, `pruner` and `callbacks`.

    Args:
        task: A name in `TASKS`.
    """
    with quiet_libraries():
        return Sweep.checked(plan_sweep(task, options)).run()


def plan_sweep(task: str, options: Options) -> Plan:
    """The plan, with its folder as the options' `out`, and as any sweep that is stored there requires."""
    if not options.out:
        plan = make_plan(task, options)
        options = replace(options, out=default_folder(plan))
        if not Path(options.out or "", SPEC).exists():
            return replace(plan, options=options)
    return make_plan(task, options, stored=stored_spec(Path(options.out or "").expanduser()))


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Keep whatever a library or a plugin prints out of --json's output."""
    with quiet_mlflow(), quiet_optuna(), redirect_stdout(sys.stderr):
        yield


@dataclass(frozen=True)
class Sweep:
    """A plan that has passed every check which needs no writing."""

    plan: Plan
    out: Path
    executor: Executor

    @staticmethod
    def checked(plan: Plan, *, leave_out: bool = False) -> "Sweep":
        """Check the folder, the machine and the task. `leave_out` drops a method that cannot run."""
        options, uri = plan.options, named_uri(plan.options.tracking_uri)
        out = Path(options.out or default_folder(plan)).expanduser().resolve()
        check_ours(out)
        (executor := EXECUTORS[options.executor](options)).check()
        _check_stores(options.storage, uri)
        checksum = plan.task.prepare()
        plan, warnings = drop_unsupported_methods(plan, leave_out)
        spec, stored = plan.spec, stored_spec(out)
        spec.name, spec.data_checksum = options.name or out.name, checksum
        spec.tracking_uri, spec.command = (
            uri and public_uri(uri),
            options.command and public_command(options.command),
        )
        spec.lasting_warnings |= {f"task.{index}": warning for index, warning in enumerate(warnings)}
        spec.replaying = asdict(replaying) if (replaying := choose_for(plan).replaying) else None
        spec.evidence = task_evidence(plan.task, plan.plain_method(), test=False)
        if stored and stored.test_evidence is not None and spec.seeds:
            spec.test_evidence = _test_evidence(plan)
        if stored:
            merge_with_stored(out, plan)
        if spec.seeds:
            fetch_ahead(plan.task)
        return Sweep(plan, out, executor)

    def run(self, trials: Sequence[tuple[Run, list[CurvePoint]]] = ()) -> dict[str, Any]:
        """Do what is still to do, and return the summary. `trials` from elsewhere replace the search."""
        with ExitStack() as stack:
            stack.enter_context(self.executor.reserved())
            stack.enter_context(locked(self.out))
            plan, store, ledger, warnings = self._open(stack)
            if trials and any(group.edition for group in plan.spec.groups.values()):
                raise UsageError("the method has changed since these trials ran; run the experiment again")
            if trials and not ledger.runs():
                ledger.save([run for run, _ in trials], [Update(run.key, {}, curve) for run, curve in trials])
            _announce(plan, ledger, warnings)
            tracker = stack.enter_context(closing(Tracker(store, ledger)))
            try:
                with Progress(plan, ledger, tracker).logged():
                    self._train(plan, ledger, tracker)
                    models = tracker.flush()
            except OSError as error:
                raise SweepStopped(str(error)) from error
            results = Results(self.out)
            studies = {name: (results.axes(name), results.trials_of(name)) for name in plan.spec.groups}
            export_studies(self.out, plan.spec.criterion, studies)
            result: dict[str, Any] = summary(results, models) | {"tracking_uri": store.shown}
            result["warnings"] += dict.fromkeys(warnings + tracker.warnings)
            write_json(self.out / RESULT, {"format": FORMAT, **result})
            return result

    def _open(self, stack: ExitStack) -> tuple[Plan, Store, Ledger, list[str]]:
        """Begin the folder, or bring the stored one up to date. Also returns warnings of repairs."""
        plan, is_new = self.plan, not (self.out / SPEC).exists()
        if not is_new:  # again, now that nobody else can change it
            spec, notes = merge_with_stored(self.out, plan)
            plan = replace(plan, spec=spec)
            for text in notes:
                note(text)
        store = Store(self.out, plan.spec, named_uri(plan.options.tracking_uri))
        warnings = [] if is_new else repair(store)
        store.check_writable()
        if is_new:  # first, since it is what marks the folder as a sweep's
            write_spec(self.out, plan.spec)
        ledger = stack.enter_context(closing(Ledger(self.out)))
        if not is_new:
            if plan.spec.format < FORMAT:
                upgrade_ledger(ledger, plan.spec)
            write_spec(self.out, plan.spec)
            warnings += reopen_runs(ledger, plan)
            for run in ledger.runs():
                self._probe_method(plan, run)
        return plan, store, ledger, warnings

    def _train(self, plan: Plan, ledger: Ledger, tracker: Tracker) -> None:
        spec, options = plan.spec, plan.options
        filesystem, root = open_storage(options.storage or str(self.out / "storage"))
        checkpoints = Checkpoints(filesystem, f"{root}/{spec.id}")
        protocol = Protocol(
            plan,
            ledger,
            read_scores=tracker.scores,
            in_doubt=lambda counts: in_doubt(spec, ledger.runs(), counts),
            open_test=lambda: self._record_test(plan),
        )
        queue = JobQueue(
            protocol.phases(), ledger, checkpoints, spec.criterion, lambda run: self._probe_method(plan, run)
        )
        if not queue.finished:
            (self.out / RESULT).unlink(missing_ok=True)
            checkpoints.prepare()
            # Workers check the data as it is today, even where --keep-results has let it change.
            setup = replace(setup_for(plan, checkpoints), data_checksum=self.plan.spec.data_checksum)
            with self.executor.started(tracker.start):
                queue.start(Packer(plan.task, setup.kinds, plan.budget, self.executor.placement(plan.task)))
                if spec.seeds and type(plan.task).predictor is not Task.predictor:
                    tracker.expect_models()
                self.executor.run(queue, setup, WorkerOutput(self.out).show)
        if not queue.finished:
            raise SweepStopped("Tune ended with work still to do")
        # Checkpoints are of no more use, unless a failed run may be tried again.
        if not any(run.status == "failed" for run in ledger.runs()):
            with suppress(OSError):
                filesystem.delete_dir(checkpoints.root)
                (self.out / "storage").rmdir()

    def _probe_method(self, plan: Plan, run: Run) -> None:
        """Record what a user's method computes, once a worker has run these settings safely."""
        group = plan.spec.groups.get(run.group)
        if group and group.probe is None and (run.status == "finished" or run.steps >= METHOD_STEPS):
            kind = type(plan.spaces[run.group].defaults)
            group.probe = {} if is_built_in(kind) else method_probe(kind.create(run.settings), run.steps)
            if group.probe:
                write_spec(self.out, plan.spec)

    def _record_test(self, plan: Plan) -> None:
        if plan.spec.test_evidence is None:
            plan.spec.test_evidence = _test_evidence(plan)
            write_spec(self.out, plan.spec)


def _test_evidence(plan: Plan) -> dict[str, Any] | None:
    """What the task reads of test; None if that is missing, which the runs on test will report."""
    with suppress(DataError, OSError):
        return task_evidence(plan.task, plan.plain_method(), test=True)
    return None


def _check_stores(storage: str | None, tracking_uri: str | None) -> None:
    if storage:
        try:
            filesystem, root = open_storage(storage)
            filesystem.create_dir(root)
        except (OSError, ValueError) as error:
            raise UsageError(redacted(f"cannot use --storage {storage}: {error}", storage)) from None
    if tracking_uri:
        check_answers(tracking_uri)
    else:
        check_sqlite()


def _announce(plan: Plan, ledger: Ledger, warnings: list[str]) -> None:
    logger.info(announcement(plan))
    for method, reason in plan.spec.left_out.items():
        logger.info("%s is left out: %s", method, reason)
    for warning in warnings + unequal_trials(
        {name: group.trials for name, group in plan.spec.groups.items()}
    ):
        logger.warning(warning)
    if runs := ledger.runs():
        ended = sum(run.role == "search" and run.status != "unfinished" for run in runs)
        logger.info("Resuming %s: %s are done", ledger.folder, ended)
    else:
        logger.info("Writing to %s", ledger.folder)
