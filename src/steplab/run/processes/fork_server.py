"""The warm server: imports the heavy modules once, then forks a keeper for each team.

It also stands behind the keepers: when one is killed, its processes fall to the server, which
ends them. That work is done in signal handlers, so that it does not wait for a long import.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from typing import NoReturn

from steplab.run.processes import blas, process_tree, supervisor
from steplab.run.processes.channel import Channel
from steplab.run.processes.launch_config import LaunchConfig


class ForkServer:
    def __init__(self, control: Channel, coordinator: int) -> None:
        self._control, self._coordinator = control, coordinator
        # Our copy of a keeper's socket stays open until all of its team is gone, so the end of
        # that stream tells the coordinator just that, however the keeper ended.
        self._supervisors: dict[int, tuple[LaunchConfig, socket.socket]] = {}

    def serve(self) -> NoReturn:
        process_tree.adopt_orphans()
        for number in supervisor.STOP_SIGNALS:
            signal.signal(number, lambda *_: self._quit())
        signal.signal(signal.SIGCHLD, lambda *_: self._look_around())
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        # Not a deadly signal: it also comes when only the thread that started us has ended.
        process_tree.signal_when_parent_dies(signal.SIGCHLD)
        self._look_around()
        try:
            while True:
                request = self._control.receive()
                if isinstance(request, LaunchConfig):
                    self._fork_keeper(request)
                else:
                    _import(request)
        except EOFError:
            pass
        except BaseException:
            traceback.print_exc()
        self._quit()

    def _fork_keeper(self, plan: LaunchConfig) -> None:
        line, *rank_sockets = (self._control.take_socket() for _ in range(plan.ranks + 1))
        signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.SIGNALS)
        pid = os.fork()
        if pid == 0:
            self._control.close()
            for _, other in self._supervisors.values():
                other.close()
            supervisor.main(plan, Channel(line), rank_sockets)
        self._supervisors[pid] = plan, line
        for sock in rank_sockets:
            sock.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, supervisor.SIGNALS)

    def _look_around(self) -> None:
        if os.getppid() != self._coordinator:
            self._quit()
        for pid in list(self._supervisors):
            # This handler can interrupt itself, and the inner call may have reaped the keeper.
            with contextlib.suppress(ChildProcessError):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    self._bury(pid, tidy=status == 0)

    def _bury(self, pid: int, tidy: bool) -> None:
        plan, line = self._supervisors.pop(pid)
        if not tidy:
            # A child in our own session belongs to an import that is under way.
            process_tree.kill_descendants(
                spare=lambda child: child.pid in self._supervisors or child.session == os.getpid()
            )
            plan.remove_scratch()
        line.close()

    def _quit(self) -> NoReturn:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.SIGNALS)
            process_tree.kill_descendants()
            for plan, _ in self._supervisors.values():
                plan.remove_scratch()
        finally:
            os._exit(0)


def _import(modules: list[str]) -> None:
    for name in modules:
        try:
            importlib.import_module(name)
        except BaseException:
            # A rank that needs the module meets the same failure, and reports it.
            traceback.print_exc()
    if _has_started_cuda():
        raise RuntimeError(f"importing {', '.join(modules)} started CUDA, which no fork can use")
    blas.find_libraries()
    # A collection in a rank would otherwise walk all these objects, and copy their pages.
    gc.freeze()


def _has_started_cuda() -> bool:
    """Counting GPUs through the driver is enough, and torch does so where NVML cannot, as with
    MIG. The driver then answers, while torch still says that it has not started."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def main(control: int, coordinator: int) -> NoReturn:
    gc.disable()
    os.set_inheritable(control, False)
    _import([])
    ForkServer(Channel(socket.socket(fileno=control)), coordinator).serve()
