#!/usr/bin/env bash
# What cluster.yaml and cluster-lab.yaml do on a node. Once installed, this is the command `bisweep-node`.
set -euo pipefail

usage="usage: bisweep-node COMMAND
  sweep NAME TASK [FLAGS]    start or resume ~/sweeps/NAME in the background, with the flags of bisweep sweep
  compare NAME TASK [FLAGS]  the same for bisweep compare
  interrupt NAME             stop either as Ctrl-C would
  dump                       save MLflow's database as ~/sweeps/mlflow.dump
  start STORAGE              start PostgreSQL and MLflow; artifacts and checkpoints will go to STORAGE
  stop                       stop those two
  install [--pinned]         install the checkout that holds this script; --pinned, with the head's versions"

script=$(realpath "${BASH_SOURCE[0]}")
checkout=${script%/cluster/*}
state=$HOME/.bisweep
venv=$state/venv
sweeps=$HOME/sweeps
# Inside the checkout, and not ignored by git, so that Ray copies it from the head to each new worker.
pins=$checkout/cluster/pins.txt
mlflow_port=${BISWEEP_MLFLOW_PORT:-5000}
attempts=5

fail() {
    echo "bisweep-node: $*" >&2
    exit 2
}

install() {
    mkdir -p "$state/bin"
    exec 9>"$state/install.lock" # nodes may share a home folder
    flock 9
    [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
    # A worker that starts days after the head must not get a newer Ray or torch. Editable, so that runs
    # record the checkout's commit.
    local constraints=()
    [[ ${1-} == --pinned ]] && constraints=(--constraint "$pins")
    if ! [[ ${1-} == --pinned ]] || ! cmp -s "$pins" "$venv/pins.txt"; then
        "$venv/bin/pip" install --quiet "${constraints[@]}" --editable "${checkout}[cluster,huggingface]"
        "$venv/bin/pip" list --format=freeze --exclude-editable --exclude bisweep >"$venv/pins.txt"
    fi
    [[ ${1-} == --pinned ]] || cp "$venv/pins.txt" "$pins"
    ln -sf "$venv/bin/ray" "$venv/bin/bisweep" "$state/bin/"
    ln -sf "$script" "$state/bin/bisweep-node"
    local path="export PATH=\"\$HOME/.bisweep/bin:\$PATH\""
    grep -qsxF "$path" ~/.bashrc || printf '\n%s\n' "$path" >>~/.bashrc
}

postgres() {
    local folders=(/usr/lib/postgresql/*/bin)
    PATH=$PATH:${folders[-1]} "$@"
}

# Runs a command that outlives the SSH session, unless the last one of that name is still running.
# Its lock says that it lives; the process id, which a reboot may give to another, counts only then.
detach() {
    local lock=$state/$1.lock log=$2
    shift 2
    exec 9>>"$lock"
    flock --nonblock 9 || return 1
    setsid nohup env "$@" </dev/null >>"$log" 2>&1 &
    echo $! >"$lock"
    exec 9>&-
    # Until it has a session of its own, the end of this one would take it along.
    while [[ $(ps -o sid= -p $!) -eq $(ps -o sid= -p $$) ]]; do sleep 0.1; done
}

is_running() { ! flock --nonblock "$state/$1.lock" true; }

terminate() {
    is_running "$1" || return 0
    kill -TERM -- "-$(<"$state/$1.lock")"
    flock --wait 300 "$state/$1.lock" true || fail "$1 is still running"
}

mlflow_answers() { (: <"/dev/tcp/127.0.0.1/$mlflow_port") 2>/dev/null; }

start() {
    local storage=${1-} data=$state/postgres
    [[ $storage == /* || $storage == s3://* ]] || fail "STORAGE must be an s3:// URI or an absolute path"
    echo "${storage%/}" >"$state/storage"

    # The login user's own server, on a socket in a private folder and on no port.
    if [[ ! -d $data ]]; then
        rm -rf "$data.partial"
        postgres initdb "$data.partial" --username=mlflow --auth=trust --encoding=UTF8 >/dev/null
        mv "$data.partial" "$data"
    fi
    if ! [[ -s $data/postmaster.pid && $(ps -o comm= -p "$(head -1 "$data/postmaster.pid")") == postgres ]]; then
        rm -f "$data/postmaster.pid" "$data"/.s.PGSQL.*.lock # since a reboot, their id may be another's
        postgres pg_ctl start --wait --pgdata="$data" --log="$state/postgres.log" \
            --options="-c listen_addresses= -c unix_socket_directories='$data'"
    fi

    # Only the driver, on this node, talks to MLflow.
    is_running mlflow || ! mlflow_answers || fail "port $mlflow_port is taken; set BISWEEP_MLFLOW_PORT in ~/.bashrc"
    detach mlflow "$state/mlflow.log" \
        MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false \
        "$venv/bin/python" -m mlflow server --host 127.0.0.1 --port "$mlflow_port" --workers 1 \
        --backend-store-uri "postgresql+psycopg2://mlflow@/postgres?host=$data" \
        --artifacts-destination "${storage%/}/artifacts" || exec 9>&-
    until mlflow_answers; do
        is_running mlflow || fail "MLflow did not start: $(tail "$state/mlflow.log")"
        sleep 1
    done
}

stop() {
    terminate mlflow
    postgres pg_ctl stop --wait --pgdata="$state/postgres"
}

dump() {
    mkdir -p "$sweeps"
    postgres pg_dump --host="$state/postgres" --username=mlflow --format=custom --file="$state/$$.dump" postgres
    mv "$state/$$.dump" "$sweeps/mlflow.dump"
}

check_name() { [[ ${1-} =~ ^[[:alnum:]][[:alnum:]_.-]*$ ]] || fail "NAME takes letters, digits and _.- only"; }

sweep() { launch sweep "$@"; }
compare() { launch compare "$@"; }

launch() {
    local command=$1
    shift
    check_name "${1-}"
    mkdir -p "$sweeps"
    detach "sweep-$1" "$sweeps/$1.log" bash "$script" supervise "$command" "$@" || fail "$1 is running already"
    echo "Started. Its progress, and any mistake in its flags, go to $sweeps/$1.log"
}

interrupt() {
    check_name "${1-}"
    is_running "sweep-$1" || fail "$1 is not running"
    terminate "sweep-$1"
}

# Those of the workers that the cluster's file lets the autoscaler start.
possible_gpus() {
    "$venv/bin/python" - <<'END'
import pathlib, yaml

path = pathlib.Path.home() / "ray_bootstrap_config.yaml"
kinds = yaml.safe_load(path.read_text())["available_node_types"].values() if path.exists() else []
print(sum(kind.get("max_workers", 0) * int(kind.get("resources", {}).get("GPU", 0)) for kind in kinds))
END
}

# Nobody is watching, so a sweep that stops short (its driver killed, its storage away) is resumed.
supervise() {
    local command=$1 out=$sweeps/$2 status attempt gpus
    gpus=$(possible_gpus)
    ((gpus)) || gpus=
    trap 'attempts=0' TERM
    for ((attempt = 1; ; attempt++)); do
        status=0
        "$venv/bin/bisweep" "$command" --address auto --out "$out" --storage "$(<"$state/storage")/checkpoints" \
            --tracking-uri "http://127.0.0.1:$mlflow_port" ${gpus:+--gpus "$gpus"} "${@:3}" || status=$?
        [[ -e $out/result.json || $status == 2 || $attempt -ge $attempts ]] && break
        sleep 60 || break
    done
    dump || true
    echo "bisweep-node: the sweep ended with status $status"
}

case ${1-} in
install | start | stop | dump | sweep | compare | interrupt | supervise) "$@" ;;
*) fail "$usage" ;;
esac
