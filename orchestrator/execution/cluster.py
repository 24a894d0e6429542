"""Starts or joins Ray, and finds out what it has to offer."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from bisweep.allocator import ALLOCATOR_ENVIRONMENT
from bisweep.environment import environment
from bisweep.errors import SweepStopped
from bisweep.methods import UsageError
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.record.fingerprint import users_modules
from bisweep.orchestrator.training.packing import Placement

OBJECT_STORE_BYTES = 256 * 2**20
#: Trials that may wait for resources at once; this is the demand that an autoscaler sees.
PENDING_ON_A_CLUSTER = 64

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
    **ALLOCATOR_ENVIRONMENT,
}
# Even with usage statistics off, Ray asks three cloud metadata addresses over plain HTTP which cloud it is
# in. A proxy with no such scheme fails those requests before a socket is opened.
_NO_PLAIN_HTTP = {"all_proxy": "none://none", "no_proxy": "localhost,127.0.0.1", "http_proxy": ""}


@contextmanager
def connected(options: Options) -> Iterator[dict[str, str | None]]:
    """Yields the environment that workers must restore. A caller's own Ray is used, and left running."""
    pending = PENDING_ON_A_CLUSTER if options.address else options.workers or os.cpu_count() or 1
    defaults = _TUNE_DEFAULTS | {"TUNE_MAX_PENDING_TRIALS_PG": str(pending)}
    with environment(_QUIET | ({} if options.address else _LOCAL), defaults):
        import ray

        if ray.is_initialized():
            yield {}
            return
        if not options.address and ray.util.get_node_ip_address() not in ("127.0.0.1", "::1"):
            print(
                "warning: ray was imported before the sweep, so it listens beyond loopback", file=sys.stderr
            )
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            restored = _join(options.address) if options.address else _start(options)
            if signal.getsignal(signal.SIGTERM) != on_sigterm:  # Ray's handler would exit without a word
                signal.signal(signal.SIGTERM, on_sigterm)
            yield restored
        finally:
            ray.shutdown()


def _start(options: Options) -> dict[str, str | None]:
    import ray

    try:
        with environment(_NO_PLAIN_HTTP):
            ray.init(
                address="local",
                num_cpus=options.workers and options.workers * options.threads,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.CRITICAL,
                log_to_driver=False,
            )
    except Exception as error:  # Ray raises a bare one when a busy machine makes it time out
        raise SweepStopped(f"Ray did not start: {error}") from error
    return {name: os.environ.get(name) for name in _NO_PLAIN_HTTP}


def _join(address: str) -> dict[str, str | None]:
    import ray

    try:
        ray.init(address=address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot join the Ray cluster at {address}: {error}") from error
    return {}


def check_reachable(address: str | None) -> None:
    """Ray itself retries a dead address for many minutes."""
    if address in (None, "auto"):
        return
    host, _, port = str(address).rpartition(":")
    if "://" in host or not (host and port.isdigit()):
        raise UsageError(
            f"--address must be `auto` or the head's HOST:PORT, from one of its nodes, not {address}"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error}") from None


def check_callbacks(callbacks: Sequence[object]) -> None:
    # Without importing Ray, which must wait for its environment.
    if not isinstance(callbacks, Sequence) or not all(hasattr(each, "on_trial_result") for each in callbacks):
        raise UsageError(f"callbacks must be a list of ray.tune.Callback objects, not {callbacks!r}")


def send_by_value(*classes: type) -> None:
    """Has Ray send workers the user's code as it is loaded here, since they may lack its files."""
    from ray import cloudpickle

    for module in users_modules(*classes):
        cloudpickle.register_pickle_by_value(module)


def find_placement(options: Options) -> Placement:
    import ray

    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    if all(node["Resources"].get("CPU", 0) < options.threads for node in ray.nodes()):
        print(f"Waiting for a node with {options.threads} or more cores to join", file=sys.stderr)
    on_gpus = options.device == "cuda" or (options.device == "auto" and gpus > 0)
    if on_gpus:
        # max_calls, or a process bound to this GPU could later be granted another.
        probe = ray.remote(num_gpus=0.25, max_calls=1, max_retries=-1)(_gpu_memory)
        if not gpus:
            print("Waiting for a node with a GPU to join", file=sys.stderr)
        # On an autoscaling cluster, this request also starts the first GPU node.
        gpu_memory = ray.get(probe.remote())
        if gpu_memory:
            return Placement("cuda", options.workers or max(gpus, 1), gpu_memory, asks_for_gpus=True)
        if options.device == "cuda":
            raise UsageError("--device cuda: a node declares a GPU, but torch finds no CUDA device there")
    slots = max(1, int(resources.get("CPU", 0)) // options.threads)
    return Placement("cpu", min(slots, options.workers or slots), resources["memory"] / slots, on_gpus)


def _gpu_memory() -> int | None:
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None
