"""The shell text that starts agents on the hosts of a Grid Engine job.

Grid Engine signals one process group on each host: SIGUSR2 as notice if the job has `-notify`, and
then SIGKILL. It deletes the whole job if a task of `qrsh -inherit` dies of a signal, as one does
when its `qrsh` is killed. So on each host a relay stays in that group, and the guard runs in a
session of its own, on a pipe from the relay. The notice becomes a cancel, and after a SIGKILL the
guard lives to sweep.
"""

import os
import re
import shlex

from msgspec import structs

from sexton.engines.scripts import set_up, with_ticket_on_stdin
from sexton.model.pilots import Allocation, PilotSpec

# With this file in the allocation's directory, the notice means a kill.
KILL_FILE = "kill"

# One compound command, so that bash has read all of it when the ticket's turn comes on stdin.
_RELAY = """{{
noticed= ticks=
trap 'noticed=1' USR2 TERM INT HUP
trap : USR1 XCPU PIPE
IFS= read -r ticket || exit 2
notify=$(sed -n 's/^notify=//p' "$SGE_JOB_SPOOL_DIR/config" 2>/dev/null)
job=/proc/$(cat "$SGE_JOB_SPOOL_DIR/pid" 2>/dev/null || echo unknown)
[ -d "$job" ] || job=$SGE_JOB_SPOOL_DIR
coproc guard {{ exec setsid /bin/bash -c {guard} >&2; }}
pid=$guard_PID
exec 8>&"${{guard[1]}}"
say() {{ printf '%s\\n' "$1" >&8 2>/dev/null; }}
say "$ticket"
while kill -0 "$pid" 2>/dev/null; do
    if IFS= read -r -t 0.1 word; then say "$word"; elif (($? < 128)); then break; fi
    # One that `qrsh` did not start gets no signal when the job ends.
    [ -d "$job" ] || break
    if [ "$noticed" ] && [ -z "$ticks" ]; then
        [ -e {kill_file} ] && break
        echo "Grid Engine is ending the job" >&2
        say cancel
        ticks=$((notify > 6 ? 9 * (notify - 3) : 5 * notify))
    fi
    [ "$ticks" ] && ((ticks-- <= 0)) && break
done
say kill
while wait "$pid"; status=$?; kill -0 "$pid" 2>/dev/null; do :; done
# Grid Engine gives meanings of its own to 99 and 100, and reads those from 128 as signals.
exit $((status < 99 ? status : 1))
}}
"""

# start HOST SLOTS RANK WHERE, with the ticket on stdin. Only this host knows our GPUs' numbers.
_START = """relay={relay}
start() {{
    local text="export SEXTON_PILOT_CPUS=$2 SEXTON_PILOT_RANK=$3
$relay"
    if [ "$4" = local ]; then
        /bin/bash -s < <(printf %s "$text"; trap '' USR1 USR2 XCPU; exec cat)
    else
        env -u CUDA_VISIBLE_DEVICES -u ROCR_VISIBLE_DEVICES -u HIP_VISIBLE_DEVICES \\
            setsid qrsh -inherit -V {arguments} -noshell "$1" /bin/bash -s \\
            < <(printf %s "$text"; trap '' USR1 USR2 XCPU; exec cat)
    fi
}}
"""

# Where the slots lie on fewer hosts than were asked for, a host has several agents.
_BATCH = """#!/bin/bash
exec >>{log} 2>&1 || exit 2
trap : USR1 USR2 XCPU TERM
PATH=$SGE_O_PATH:$PATH
[ "$PWD" != / ] || cd {cwd} 2>/dev/null
{no_set_up}{start}
if [ "${{PE_HOSTFILE-}}" ]; then
    hosts=$(awk '!($1 in n) {{ at[++i] = $1 }} {{ n[$1] += $2 }}
        END {{ for (j = 1; j <= i; j++) print at[j], n[at[j]] }}' "$PE_HOSTFILE")
else
    hosts="$HOSTNAME 1"
fi
share=$NSLOTS where=local
if (($(wc -l <<<"$hosts") < {nodes} && NSLOTS >= {nodes})); then
    share=$((NSLOTS / {nodes}))
    echo "Grid Engine granted fewer than {nodes} hosts, so a host has several agents"
fi
hold() {{
    trap '' USR1 USR2 XCPU TERM
    cat {ticket}
    while kill -0 $$ 2>/dev/null; do sleep 1; done
}}
while read -r host slots; do
    for ((rank = 0; slots > 0; rank++, slots -= share)); do
        cpus=$((slots < share ? slots : share))
        (
            trap : USR1 USR2 XCPU TERM
            start "$host" $(({most} && {most} < cpus ? {most} : cpus)) $rank $where < <(hold)
            echo >>{ended}
        ) &
    done
    where=remote
done <<<"$hosts"
until wait; do :; done
"""


def _functions(request: PilotSpec) -> str:
    """Set-up lines may call what the user's shell exports, which Grid Engine does not pass on."""
    text = ""
    for variable, body in request.env.items() if request.setup else ():
        if found := re.fullmatch(rb"BASH_FUNC_([\w.:-]+)(%%|\(\))", variable):
            text += f"eval {shlex.quote(os.fsdecode(found[1] + body))}\n"
    return text


def _start(allocation: Allocation, qrsh_arguments: list[str]) -> str:
    request = allocation.request
    # The rank is known only once the job runs, so it replaces the one that is written here.
    ranked = [b"/bin/bash", b"-c", b'exec "${@:1:$#-2}" "$SEXTON_PILOT_RANK" -', b"bash"]
    guard = with_ticket_on_stdin(structs.replace(request, command=ranked + request.command), 0)
    kill_file = f"{allocation.directory}/{KILL_FILE}"
    relay = _RELAY.format(
        guard=shlex.quote(_functions(request) + guard), kill_file=shlex.quote(kill_file)
    )
    return _START.format(relay=shlex.quote(relay), arguments=shlex.join(qrsh_arguments))


def for_batch_job(allocation: Allocation, cwd: str, most_cpus: int) -> str:
    """No agent offers more than `most_cpus`, unless that is 0."""
    files = {n: shlex.quote(f"{allocation.directory}/{n}") for n in ("log", "ticket", "ended")}
    start, nodes = _start(allocation, []), allocation.request.nodes
    # The lines are for the nodes. Even with none, this marks which variables are the submitter's.
    no_set_up = set_up(structs.replace(allocation.request, setup=[]))
    return _BATCH.format(
        start=start, no_set_up=no_set_up, nodes=nodes, most=most_cpus, cwd=shlex.quote(cwd), **files
    )


def for_host(
    allocation: Allocation, host: str, slots: int, arguments: list[str], *, is_local: bool
) -> str:
    """Of a job that already runs. It takes the ticket on stdin."""
    call = shlex.join(["start", host, str(slots), "0", "local" if is_local else "remote"])
    return f"{_start(allocation, arguments)}{call}\nexit"
