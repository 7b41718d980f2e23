"""A team's keeper: forks the ranks, reports their deaths, and leaves no process behind.

It runs none of the user's code, and adopts every orphan below it. It sends the coordinator its
own `Process` with those of the ranks, and then a rank and an exit code for each death.
"""

import contextlib
import os
import selectors
import signal
import socket
import traceback
from typing import NoReturn

from steplab.run.processes import process_tree, rank
from steplab.run.processes.channel import Channel
from steplab.run.processes.launch_config import LaunchConfig

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
SIGNALS = (*STOP_SIGNALS, signal.SIGCHLD)


def main(plan: LaunchConfig, line: Channel, sockets: list[socket.socket]) -> NoReturn:
    """Starts with `SIGNALS` blocked. Exits with 0 only when it has cleaned up."""
    code = 1
    ranks: dict[int, int] = {}
    try:
        try:
            os.setsid()
            process_tree.adopt_orphans()
            plan.scratch.mkdir(mode=0o700)
            _fork_ranks(plan, line, sockets, ranks)
            line.send([process_tree.look_up(pid) for pid in (os.getpid(), *ranks)])
            _watch(line, ranks)
        finally:
            _kill_all(ranks)
            plan.remove_scratch()
        code = 0
        # Unmapping torch takes as long as forking it: the next team need not wait for our exit.
        with contextlib.suppress(OSError):
            line.socket.shutdown(socket.SHUT_RDWR)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _fork_ranks(
    plan: LaunchConfig, line: Channel, sockets: list[socket.socket], ranks: dict[int, int]
) -> None:
    me = os.getpid()
    for index, sock in enumerate(sockets):
        pid = os.fork()
        if pid == 0:
            for other in (line.socket, *sockets[index + 1 :]):
                other.close()
            for number in SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            rank.main(plan, index, Channel(sock), supervisor=me)
        ranks[pid] = index
        sock.close()


def _watch(line: Channel, ranks: dict[int, int]) -> None:
    """Returns when the coordinator hangs up or dies, or we are told to stop."""
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    selector = selectors.PollSelector()
    selector.register(signals, selectors.EVENT_READ)
    selector.register(line.socket, selectors.EVENT_READ)
    while all(key.fd == signals for key, _ in selector.select()):
        if set(os.read(signals, 4096)).intersection(STOP_SIGNALS):
            return
        _report_deaths(line, ranks)


def _report_deaths(line: Channel, ranks: dict[int, int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if pid in ranks:
                if not process_tree.LINUX:
                    _kill_group(pid)  # Its children did not fall to us: this is the last chance.
                line.send((ranks.pop(pid), os.waitstatus_to_exitcode(status)))


def _kill_all(ranks: dict[int, int]) -> None:
    # These are our children and not yet reaped, so their pids cannot have been used again.
    for pid in ranks:
        _kill_group(pid)
        os.kill(pid, signal.SIGKILL)
    process_tree.reap(ranks)
    while process_tree.has_children():
        process_tree.kill_descendants()


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
