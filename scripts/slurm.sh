#!/usr/bin/env bash
# A real Slurm with two nodes, n1 and n2, on this machine's loopback. It has no accounting.
#
#   slurm.sh install          Debian's packages, if they are missing
#   slurm.sh start DIR        prints the line that exports SLURM_CONF
#   slurm.sh stop DIR
#   slurm.sh run COMMAND...   starts one, runs the command, and stops it
set -euo pipefail
PATH=$PATH:/usr/sbin

install() {
    command -v slurmctld slurmd sbatch munged ip | wc -l | grep -qx 5 && return
    local as_root
    as_root=$([ "$(id -u)" = 0 ] || echo "sudo -n")
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        slurmctld slurmd slurm-client munge iproute2 >/dev/null
}

free_ports() {
    python3 -c 'import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]))'
}

configure() {
    local dir=$1 host ports
    host=$(hostname -s)
    read -ra ports < <(free_ports)
    cat >"$dir/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=${ports[0]}
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/munge
AuthInfo=socket=$dir/munge/sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/ctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/ctld.log
SlurmdLogFile=$dir/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=5
ReturnToService=2
NodeName=n1 NodeHostname=$host NodeAddr=127.0.0.1 Port=${ports[1]} CPUs=2 RealMemory=4000
NodeName=n2 NodeHostname=$host NodeAddr=127.0.0.1 Port=${ports[2]} CPUs=2 RealMemory=4000
PartitionName=test Nodes=ALL Default=YES State=UP PriorityTier=1 MaxTime=120
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
CONF
}

# Tries a command for up to half a minute.
await() {
    for _ in $(seq 150); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.2
    done
    return 1
}

both_idle() { [ "$(sinfo -h -p test -t idle -o %D)" = 2 ]; }
no_jobs() { [ -z "$(squeue -h)" ]; }
gone() { ! kill -0 "$1" || grep -q ') Z' "/proc/$1/stat"; }

start() {
    local dir=$1
    mkdir -p "$dir"/{munge,state,spool-n1,spool-n2}
    export SLURM_CONF=$dir/slurm.conf
    configure "$dir"
    mungekey --create --force --keyfile="$dir/munge/key"
    munged --force --socket="$dir/munge/sock" --key-file="$dir/munge/key" \
        --pid-file="$dir/munge.pid" --seed-file="$dir/munge/seed" --log-file="$dir/munge/log"
    slurmctld -c
    slurmd -N n1
    slurmd -N n2
    await both_idle || { tail "$dir"/*.log >&2 && echo "Slurm did not start" >&2 && return 1; }
}

stop() {
    local dir=$1 pid
    export SLURM_CONF=$dir/slurm.conf
    [ -f "$dir/ctld.pid" ] && scancel --user="$(id -un)" && await no_jobs || true
    for name in n1 n2 ctld munge; do
        pid=$(cat "$dir/$name.pid" 2>/dev/null) || continue
        kill "$pid" 2>/dev/null && await gone "$pid" || true
    done
}

case "${1:-}" in
install) install ;;
start) dir=$(realpath -m "$2") && start "$dir" && printf 'export SLURM_CONF=%q\n' "$SLURM_CONF" ;;
stop) stop "$(realpath "$2")" ;;
run)
    dir=$(mktemp -d)
    trap 'stop "$dir"; rm -rf "$dir"' EXIT
    start "$dir"
    # The tests take nodes down, so they run only on the cluster that this variable names.
    STEPLAB_TEST_SLURM=$SLURM_CONF "${@:2}"
    ;;
*) sed -n '2,7s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
