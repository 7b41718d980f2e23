"""Connects the other machines of an allocation to the first.

The first posts its address and a fresh key. Each end proves that it has the key before any message
is read, since messages are pickles. The port closes once everyone has joined.
"""

import hmac
import ipaddress
import os
import socket
import struct
import time
from contextlib import ExitStack, closing, suppress

import msgspec
import psutil

from steplab.core.errors import InputError
from steplab.run.processes.rendezvous_stores import RendezvousStore

PATIENCE_S = 300
SILENCE_S = 15
"""A link that has carried no answer for so long counts as lost."""
_HANDSHAKE_S = 5
_NONCE = 32
_NODE = struct.Struct("!I")


class _Invitation(msgspec.Struct, frozen=True):
    host: str
    port: int
    key: bytes


def receive(board: RendezvousStore, nodes: int) -> list[socket.socket]:
    """On the first machine: a connection to each other one, in order. Raises InputError."""
    host, key = board.own_address(), os.urandom(_NONCE)
    joined: dict[int, socket.socket] = {}
    deadline = time.monotonic() + PATIENCE_S
    with closing(board), listen(host) as server, ExitStack() as on_failure:
        board.post(msgspec.json.encode(_Invitation(host, server.getsockname()[1], key)))
        server.settimeout(1)
        while absent := sorted(set(range(1, nodes)) - set(joined)):
            if time.monotonic() > deadline:
                who = ", ".join(map(str, absent))
                raise InputError(f"machine {who} did not join in {PATIENCE_S} s; {board.advice}")
            with suppress(OSError), ExitStack() as unless_known:
                sock = unless_known.enter_context(server.accept()[0])
                if (node := _admit(sock, key)) in absent:
                    joined[node] = _tuned(sock)
                    on_failure.push(unless_known.pop_all())
        on_failure.pop_all()
    return [joined[node] for node in sorted(joined)]


def attend(board: RendezvousStore, node: int) -> socket.socket:
    """On any other machine: the connection to the first. Raises InputError."""
    deadline, why = time.monotonic() + PATIENCE_S, "it left no word"
    with closing(board):
        while time.monotonic() < deadline:
            # The notice may be half written, or that of an earlier command in this allocation.
            try:
                invitation = msgspec.json.decode(board.read() or b"", type=_Invitation)
                return _tuned(_knock(invitation, node))
            except msgspec.DecodeError:
                pass
            except OSError as error:
                why = f"{invitation.host}, port {invitation.port}: {error.strerror or error}"
            time.sleep(0.25)
    raise InputError(f"could not join the first machine in {PATIENCE_S} s ({why}); {board.advice}")


def listen(host: str) -> socket.socket:
    """On a free port. A host's name may mean another address here than elsewhere, so unless it
    is the loopback address itself, every interface listens."""
    try:
        private = ipaddress.ip_address(host).is_loopback
    except ValueError:
        private = host == "localhost"
    if private:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, 0), family=family)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def interface_of(sock: socket.socket) -> str | None:
    """The network interface that this end of a connection is on."""
    own = sock.getsockname()[0].removeprefix("::ffff:")
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            return name
    return None


def _admit(sock: socket.socket, key: bytes) -> int:
    """The caller's place among the machines, or -1 for a stranger."""
    sock.settimeout(_HANDSHAKE_S)
    sock.sendall(challenge := os.urandom(_NONCE))
    place, theirs, proof = (_read(sock, size) for size in (_NODE.size, _NONCE, _NONCE))
    if not hmac.compare_digest(proof, _proof(key, b"guest" + challenge + place)):
        return -1
    sock.sendall(_proof(key, b"host" + theirs))
    return int(_NODE.unpack(place)[0])


def _knock(invitation: _Invitation, node: int) -> socket.socket:
    host, port, key = msgspec.structs.astuple(invitation)
    with ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.create_connection((host, port), _HANDSHAKE_S))
        place, challenge = _NODE.pack(node), os.urandom(_NONCE)
        sock.sendall(place + challenge + _proof(key, b"guest" + _read(sock, _NONCE) + place))
        if not hmac.compare_digest(_read(sock, _NONCE), _proof(key, b"host" + challenge)):
            raise ConnectionError("another program answered")
        on_failure.pop_all()
    return sock


def _proof(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, text, "sha256")


def _read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return data


def _tuned(sock: socket.socket) -> socket.socket:
    """The kernels probe the link, so a cut shows however busy the processes are."""
    sock.settimeout(None)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 3, "KEEPINTVL": 2, "USER_TIMEOUT": SILENCE_S * 1000}
    for name, value in options.items():
        if option := getattr(socket, f"TCP_{name}", None):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock
