"""Pickled messages over a connection that only our own processes hold.

Workers block on their end. The coordinator never does: it transfers what the socket allows and then
checks its deadline, so a rank that stops halfway through a large message cannot hang it.
`multiprocessing.Connection` would block until the whole message had arrived.
"""

import contextlib
import pickle
import socket
import struct
from collections import deque
from typing import Any

_HEADER = struct.Struct("!Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def encode(message: Any) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


class Channel:
    """One end of a connection. Reading raises EOFError once the other end has gone."""

    def __init__(self, sock: socket.socket, blocking: bool = True) -> None:
        sock.setblocking(blocking)
        self.socket = sock
        self._outbox: deque[memoryview] = deque()
        self._expect(_HEADER.size, header=True)

    def _expect(self, size: int, header: bool) -> None:
        self._inbox, self._filled, self._in_header = bytearray(size), 0, header

    @property
    def sending(self) -> bool:
        """Whether part of a message still waits for `flush`."""
        return bool(self._outbox)

    def send(self, message: Any) -> None:
        self.write(encode(message))

    def write(self, payload: bytes) -> None:
        self._outbox += (memoryview(_HEADER.pack(len(payload))), memoryview(payload))
        self.flush()

    def flush(self) -> None:
        """Sends what the socket accepts now. A closed peer is reported by `read`, not here."""
        try:
            while self._outbox:
                sent = self.socket.send(self._outbox[0], _NO_SIGPIPE)
                if rest := self._outbox.popleft()[sent:]:
                    self._outbox.appendleft(rest)
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()

    def receive(self) -> Any:
        """The next message, on a blocking channel."""
        return pickle.loads(self.read() or b"")

    def read(self) -> bytearray | None:
        """The next message, still pickled; None if the rest of it has yet to come."""
        while True:
            while self._filled < len(self._inbox):
                try:
                    count = self.socket.recv_into(memoryview(self._inbox)[self._filled :])
                except BlockingIOError:
                    return None
                except OSError as error:  # between machines, also a link that has gone silent
                    raise EOFError(error.strerror) from None
                if not count:
                    raise EOFError
                self._filled += count
            data = self._inbox
            if not self._in_header:
                self._expect(_HEADER.size, header=True)
                return data
            self._expect(_HEADER.unpack(data)[0], header=False)

    def give_socket(self) -> socket.socket:
        """Makes a socket pair, passes one end to the peer's `take_socket`, returns the other."""
        ours, theirs = socket.socketpair()
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))
        with theirs, contextlib.suppress(ConnectionError):
            self.socket.sendmsg([b"."], [rights], _NO_SIGPIPE)
        return ours

    def take_socket(self) -> socket.socket:
        _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not descriptors:
            raise EOFError
        sock = socket.socket(fileno=descriptors[0])
        sock.set_inheritable(False)
        return sock

    def hang_up(self) -> None:
        """Makes the peer read the end of the stream, even if a fork holds a copy of our end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._outbox.clear()
        self.socket.close()
