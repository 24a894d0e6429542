#!/usr/bin/env bash
# Runs a sweep or a comparison within a Slurm allocation of one node or several. See docs/slurm.md.
#
#   sbatch [--nodes=N] [--gpus-per-node=N] cluster/bisweep.sbatch compare cleaning-mnist --out mnist
#
#SBATCH --job-name=bisweep
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=2G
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
cluster=()

free_port() { python3 -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])'; }

start_ray_on_every_node() {
    local cores=$SLURM_CPUS_PER_TASK port address
    local mebibytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cores))}
    # Other jobs may share a node, so no port is fixed, and none serves a caller without this job's token.
    local node=(--block --num-cpus="$cores" --object-store-memory=$((2 ** 28))
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
    ((mebibytes == 0)) || node+=(--memory=$((mebibytes * 2 ** 20)))
    RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
    export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
    port=$(free_port)
    address=$(python3 -c 'import ray; print(ray.util.get_node_ip_address())'):$port

    # Not `ray stop`, which would also end the Ray of the user's other jobs.
    trap 'kill $(jobs -pr) 2>/dev/null || true; wait' EXIT
    mkdir -p "$RAY_TMPDIR"
    # The proxy fails Ray's questions to cloud metadata addresses.
    all_proxy=none://none no_proxy=localhost,127.0.0.1,${address%:*} \
        ray start --head --port="$port" --include-dashboard=false --ray-client-server-port="$(free_port)" \
        "${node[@]}" &>"$RAY_TMPDIR/head.log" &
    wait_for_nodes "$address" 1
    local others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes="$others" --ntasks="$others" --cpus-per-task="$cores" --exclude="$SLURMD_NODENAME" \
        --no-kill --kill-on-bad-exit=0 ray start --address="$address" "${node[@]}" &>"$RAY_TMPDIR/others.log" &
    wait_for_nodes "$address" "$SLURM_JOB_NUM_NODES"
    cluster=(--address "$address")
}

# Packs are cut for the nodes that are there when the sweep starts.
wait_for_nodes() {
    local logs=$RAY_TMPDIR
    timeout 600 python3 - "$@" &>"$logs/wait.log" <<'END' || fail "Ray did not start on $2 nodes: $(tail "$logs"/*.log)"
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
}

out_of_time=
trap 'out_of_time=1; [[ -z ${driver-} ]] || kill -TERM "$driver"' USR1

((SLURM_JOB_NUM_NODES == 1)) || start_ray_on_every_node
[[ -z $out_of_time ]] || fail "the time limit came before the sweep could start; raise --time"
bisweep "$@" "${cluster[@]}" &
driver=$!
# A signal cuts `wait` short.
until wait "$driver" && status=0 || status=$?; ! kill -0 "$driver" 2>/dev/null; do :; done

if [[ $out_of_time && $status != 0 ]]; then
    ((${SLURM_RESTART_COUNT:-0} < ${BISWEEP_MOST_REQUEUES:-20})) ||
        fail "requeued ${SLURM_RESTART_COUNT:-0} times, and still unfinished. Submit it again to go on"
    echo "bisweep.sbatch: the time limit is near, so the job is requeued, and will go on from here" >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
