#!/usr/bin/env bash
# Runs a sweep or a comparison within a Slurm allocation of one node or several. See docs/slurm.md.
#
#   sbatch --cpus-per-task=8 --mem=16G [--nodes=N] cluster/bisweep.sbatch compare cleaning-mnist --out mnist
#
# Cores and memory have no line here, since sbatch would refuse any other way of asking for them.
#SBATCH --job-name=bisweep
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

fail() {
    echo "bisweep.sbatch: $*" >&2
    exit 2
}

[[ ${SLURM_JOB_ID-} ]] || fail "give this script to sbatch"
[[ ${1-} =~ ^(sweep|compare|leaderboard)$ ]] || fail "after the script come sweep, compare or leaderboard, and its arguments"
command -v bisweep >/dev/null || fail "activate the environment that has bisweep, and then run sbatch"

# Where Slurm hides no devices, a job that asked for no GPU would see those of other jobs.
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-}
# Ray's sockets need a short path on a local disk, which a scratch $TMPDIR often is not.
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp/bisweep-$SLURM_JOB_ID}
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none://none
# Without internet, Hugging Face would wait minutes for its hub before it loads a model that it has.
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE-1}
[[ ${SLURM_CPUS_ON_NODE-} != 1 || ${SLURM_CPUS_PER_TASK-} ]] ||
    echo "bisweep.sbatch: this job has one core on each node; --cpus-per-task asks for more" >&2
cluster=()

free_port() { python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])'; }

is_running() { kill -0 "$@" 2>/dev/null; }

# Becomes a Ray node, with what Slurm has allotted on this one. That may differ between nodes.
ray_node() {
    local cores=${SLURM_CPUS_ON_NODE:-${SLURM_CPUS_PER_TASK:-1}}
    local mebibytes=$((${SLURM_MEM_PER_CPU:-0} * cores + ${SLURM_MEM_PER_GPU:-0} * ${SLURM_GPUS_ON_NODE:-0}))
    mebibytes=${SLURM_MEM_PER_NODE:-$mebibytes}
    ((mebibytes == 0)) || set -- "$@" --memory=$((mebibytes * 2 ** 20))
    # Other jobs may share a node, so no port is fixed.
    exec ray start "$@" --block --num-cpus="$cores" --object-store-memory=$((2 ** 28)) \
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
}

start_ray_on_every_node() {
    local port address others=$((SLURM_JOB_NUM_NODES - 1))
    RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
    export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
    port=$(free_port)
    address=$(python3 -c 'import ray; print(ray.util.get_node_ip_address())'):$port
    local head=(--head --port="$port" --include-dashboard=false)
    # With grpc, Ray also serves its client, on a fixed port by default. Without, it refuses the flag.
    if python3 -c 'import grpc' 2>/dev/null; then head+=(--ray-client-server-port="$(free_port)"); fi

    # Not `ray stop`, which would also end the Ray of the user's other jobs.
    trap 'kill $(jobs -pr) 2>/dev/null || true; wait' EXIT
    mkdir -p "$RAY_TMPDIR"
    # The proxy fails Ray's questions to cloud metadata addresses.
    all_proxy=none://none no_proxy=localhost,127.0.0.1,${address%:*} ray_node "${head[@]}" &>"$RAY_TMPDIR/head.log" &
    wait_for_nodes "$address" 1
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --no-kill --kill-on-bad-exit=0 \
        bash -c "$(declare -f ray_node); ray_node --address=$address" &>"$RAY_TMPDIR/others.log" &
    wait_for_nodes "$address" "$SLURM_JOB_NUM_NODES"
    cluster=(--address "$address")
}

# Packs are cut for the nodes that are there when the sweep starts.
wait_for_nodes() {
    local starter=$!
    timeout 600 python3 - "$@" &>"$RAY_TMPDIR/wait.log" <<'END' &
import logging, sys, time
import ray

while not ray.is_initialized():
    try:
        ray.init(sys.argv[1], logging_level=logging.CRITICAL)
    except (ConnectionError, RuntimeError):  # the head is still starting
        ray.shutdown()
        time.sleep(1)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
END
    while is_running $! && is_running "$starter"; do sleep 0.2; done
    { is_running "$starter" && wait $!; } || fail "Ray did not start on $2 nodes: $(tail "$RAY_TMPDIR"/*.log)"
}

out_of_time=
trap 'out_of_time=1' USR1

((SLURM_JOB_NUM_NODES == 1)) || start_ray_on_every_node
[[ -z $out_of_time ]] || fail "the time limit came before the sweep could start; raise --time"
bisweep "$@" "${cluster[@]}" &
driver=$!
while is_running "$driver" && [[ -z $out_of_time ]]; do sleep 0.2; done
if kill -TERM "$driver" 2>/dev/null; then
    # It gets half of the notice, since Slurm does not requeue a job that has timed out. Nothing saved is lost.
    for _ in {1..300}; do is_running "$driver" && sleep 0.2; done
    kill -KILL "$driver" 2>/dev/null || true
fi
wait "$driver" && status=0 || status=$?

if [[ $out_of_time && $status != 0 ]]; then
    ((${SLURM_RESTART_COUNT:-0} < ${BISWEEP_MOST_REQUEUES:-20})) ||
        fail "requeued ${SLURM_RESTART_COUNT:-0} times, and still unfinished. Submit it again to go on"
    echo "bisweep.sbatch: the time limit is near, so the job is requeued, and will go on from here" >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
