"""Starts or joins Ray, and finds out what it has to offer."""

import gc
import logging
import math
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from bisweep.allocator import ALLOCATOR_ENVIRONMENT
from bisweep.environment import environment
from bisweep.errors import SweepStopped, UsageError
from bisweep.log import logger
from bisweep.orchestrator.execution.executor import Background, Executor
from bisweep.orchestrator.execution.queue import JobQueue
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.training.devices import fall_back_to_cores, probe_gpu, usable_cores, usable_memory
from bisweep.orchestrator.training.packing import Placement
from bisweep.orchestrator.training.setup import Setup
from bisweep.tasks import Task

OBJECT_STORE_BYTES = 256 * 2**20
#: Trials that may wait for resources at once; this is the demand that an autoscaler sees.
PENDING_ON_A_CLUSTER = 64
EXPLAIN_WAIT_SECONDS = 300.0
#: Ray gives its processes a fixed 30 seconds to start. A busy core, or a cold network disk, needs more.
START_TRIES = 3
#: Marks a Ray that the sweep started for itself, which no other node can join.
_OUR_OWN = "bisweep-local"
_FOLLOW_UV = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
#: A user's own values of these win.
_TUNE_DEFAULTS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # the ledger is the record, so Tune's snapshots are never read
}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # read at import; keeps Ray on loopback
    # Tune's actors cannot use the workers that Ray starts in advance.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # By default Ray lowers its workers' priority so far that any other busy program starves them.
    "RAY_worker_niceness": "0",
    **ALLOCATOR_ENVIRONMENT,
}
# Even with usage statistics off, Ray asks three cloud metadata addresses over plain HTTP which cloud it is
# in. A proxy with no such scheme fails those requests before a socket is opened.
_NO_PLAIN_HTTP = {"all_proxy": "none://none", "no_proxy": "localhost,127.0.0.1", "http_proxy": ""}


class RayExecutor(Executor):
    """Gives each job to Ray Tune as one trial, on a Ray of its own or on the cluster at `--address`."""

    #: What workers must restore of their environment.
    _environment: dict[str, str | None]

    def check(self) -> None:
        callbacks = self.options.callbacks
        # Without importing Ray, which must wait for its environment.
        if not isinstance(callbacks, Sequence) or not all(
            hasattr(item, "on_trial_result") for item in callbacks
        ):
            raise UsageError(f"callbacks must be a list of ray.tune.Callback objects, not {callbacks!r}")
        if self.options.address:
            check_reachable(self.options.address)
        else:
            super().check()

    def reserved(self) -> AbstractContextManager[object]:
        return connected(self.options) if self.options.address else nullcontext()

    @contextmanager
    def started(self, tracking: Background) -> Iterator[None]:
        waits = []
        with connected(self.options, meanwhile=lambda: waits.append(tracking())) as self._environment:
            waits[0]()
            yield

    def placement(self, task: Task) -> Placement:
        return find_placement(self.options, task)

    def run(self, queue: JobQueue, setup: Setup, show_output: Callable[[str], None]) -> None:
        # Ray must not be imported before `connected` has set its environment.
        from bisweep.orchestrator.execution.ray_tune import run_jobs

        run_jobs(queue, setup, self.options, self._environment, show_output)


@contextmanager
def connected(
    options: Options, meanwhile: Callable[[], None] = lambda: None
) -> Iterator[dict[str, str | None]]:
    """Start or join Ray, and yield the environment that workers must restore.

    A caller's own Ray is used, and left running. `meanwhile` is called once Ray is imported, to start what
    can go on while Ray does.
    """
    pending = PENDING_ON_A_CLUSTER if options.address else options.workers or usable_cores()
    defaults = _TUNE_DEFAULTS | {"TUNE_MAX_PENDING_TRIALS_PG": str(pending)}
    with environment(_QUIET | ({} if options.address else _LOCAL), defaults):
        import ray
        from ray._private import ray_constants

        meanwhile()
        if ray.is_initialized():
            yield {}
            return
        # Under `uv run`, Ray would send workers the whole current folder. It reads the variable only as it
        # is imported, which a caller may have done already.
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = ray_constants.env_bool(_FOLLOW_UV, False)
        if not options.address and ray.util.get_node_ip_address() not in ("127.0.0.1", "::1"):
            logger.warning("ray was imported before the sweep, so it listens beyond loopback")
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            restored = _join(options.address) if options.address else _start(options)
            if signal.getsignal(signal.SIGTERM) != on_sigterm:  # Ray's handler would exit without a word
                signal.signal(signal.SIGTERM, on_sigterm)
            gc.freeze()  # or the collection below would search all that the libraries hold
            yield restored
        finally:
            # Ray ends the process if another thread collects a handle of an actor during the shutdown.
            gc.collect()
            gc.unfreeze()
            ray.shutdown()


def _start(options: Options, tries: int = START_TRIES) -> dict[str, str | None]:
    import ray

    try:
        with environment(_NO_PLAIN_HTTP):
            ray.init(
                address="local",
                namespace=_OUR_OWN,
                num_cpus=options.workers * options.threads if options.workers else usable_cores(),
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.CRITICAL,
                log_to_driver=False,
                # A tenth of a worker's start would go on it. `PackTrainable` turns it on again.
                runtime_env={"worker_process_setup_hook": "gc.disable"},
            )
    except Exception as error:  # Ray raises a bare one when it times out
        if "timed out" in str(error) and tries > 1:
            return _start(options, tries - 1)
        if "AF_UNIX path length" in str(error):
            raise UsageError(
                f"Ray keeps sockets under $RAY_TMPDIR or $TMPDIR, and that path is too long ({error}). "
                "Set RAY_TMPDIR to a short one on a local disk, such as /tmp."
            ) from None
        raise SweepStopped(f"Ray did not start: {error}") from error
    return {name: os.environ.get(name) for name in _NO_PLAIN_HTTP}


def _join(address: str) -> dict[str, str | None]:
    import ray

    try:
        ray.init(address=address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot join the Ray cluster at {address}: {error}") from error
    return {}


def check_reachable(address: str) -> None:
    """Refuse a dead address, which Ray itself would retry for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in host or not (host and port.isdigit()):
        raise UsageError(
            f"--address must be `auto` or the head's HOST:PORT, from one of its nodes, not {address}"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error}") from None


def find_placement(options: Options, task: Task) -> Placement:
    import ray

    if all(node["Resources"].get("CPU", 0) < options.threads for node in ray.nodes()):
        logger.info("Waiting for a node with %s or more cores to join", options.threads)
    has_gpus = options.gpus or ray.cluster_resources().get("GPU")
    found = None
    if options.device == "cuda" or (options.device == "auto" and has_gpus and task.gains_from_gpu()):
        found = _probe_a_gpu()
    resources = ray.cluster_resources()  # after the probe, which may have started a node
    workers = min(max(1, int(resources.get("CPU", 0)) // options.threads), options.workers or math.inf)
    if isinstance(found, int):
        gpus = max(int(resources.get("GPU", 1)), options.gpus or 0)
        at_once = (options.workers or math.inf) if options.gpus else workers
        return Placement("cuda", int(min(gpus, at_once)), found, at_once, options.gpu_share)
    if found:
        fall_back_to_cores(options.device, found)
    # Ray knows a container's limit, but not a Slurm job's.
    memory = resources["memory"] if options.address else min(resources["memory"], usable_memory())
    is_fixed = not options.address and ray.get_runtime_context().namespace == _OUR_OWN
    return Placement("cpu", int(workers), memory / workers, is_fixed=is_fixed)


def _probe_a_gpu() -> int | str:
    """A GPU's free bytes, or its fault. On an autoscaling cluster, this also starts the first GPU node."""
    import ray

    if not ray.cluster_resources().get("GPU"):
        logger.info("Waiting for a node with a GPU to join")
    # max_calls, or a process bound to this GPU could later be granted another.
    asked = ray.remote(num_gpus=0.25, max_calls=1, max_retries=-1)(probe_gpu).remote()
    while not ray.wait([asked], timeout=EXPLAIN_WAIT_SECONDS)[0]:
        logger.info(
            "Still waiting for a GPU. Others may hold them all, or the cloud may refuse to start a node: on "
            "AWS, an account's quota of spot GPUs begins at 0. `ray status` on the head gives the cause."
        )
    return ray.get(asked)
