"""The coordinator's handle on one fork server."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from steplab.run.processes import environment
from steplab.run.processes.channel import Channel
from steplab.run.processes.launch_config import LaunchConfig

# Imports the same copy of steplab as the coordinator, whatever else is on the path.
_BOOT = """\
import sys
control, coordinator, home, *path = sys.argv[1:]
del sys.argv[1:]
sys.path[:] = path
from importlib import machinery, util
spec = machinery.PathFinder.find_spec("steplab", [home])
sys.modules["steplab"] = util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["steplab"])
from steplab.run.processes.fork_server import main
main(int(control), int(coordinator))
"""


class ForkServerClient:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._imported: set[str] = set()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._control = Channel(ours)
        home = Path(__file__).parents[3]
        arguments = [theirs.fileno(), os.getpid(), home, *environment.server_path(env)]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, *map(str, arguments)],
                env=environment.for_server(env),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def load(self, modules: Iterable[str]) -> None:
        if new := [name for name in modules if name not in self._imported]:
            self._imported.update(new)
            self._control.send(new)

    def fork(self, config: LaunchConfig) -> list[socket.socket]:
        """Starts a worker group. Returns the socket to its supervisor, then those to its ranks."""
        try:
            self._control.send(config)
            return [self._control.give_socket() for _ in range(config.ranks + 1)]
        except BaseException:
            self.stop()  # the server has received half a request, and cannot be used again
            raise

    def output(self) -> str:
        """The end of what the server has printed."""
        size = os.fstat(self._output.fileno()).st_size
        return os.pread(self._output.fileno(), 4000, max(size - 4000, 0)).decode(errors="replace")

    def stop(self) -> None:
        """Kills the server and anything that an import started. Running worker groups go on."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._control.close()
        self._output.close()
