"""Connects the other machines of an allocation to the first.

The first machine publishes its address and a new random key. Messages are pickles, so each end must
prove that it has the key before any message is read. The port closes once all have joined.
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

JOIN_TIMEOUT_S = 300
LINK_TIMEOUT_S = 15
"""A link with no reply to keep-alive probes for this long counts as lost."""
_HANDSHAKE_S = 5
_NONCE = 32
_NODE = struct.Struct("!I")


class _JoinAddress(msgspec.Struct, frozen=True):
    host: str
    port: int
    key: bytes


def accept_nodes(rendezvous_store: RendezvousStore, nodes: int) -> list[socket.socket]:
    """On the first machine: a connection to each other one, in order. Raises InputError."""
    host, key = rendezvous_store.own_address(), os.urandom(_NONCE)
    joined: dict[int, socket.socket] = {}
    deadline = time.monotonic() + JOIN_TIMEOUT_S
    with closing(rendezvous_store), listen(host) as server, ExitStack() as on_failure:
        rendezvous_store.post(msgspec.json.encode(_JoinAddress(host, server.getsockname()[1], key)))
        server.settimeout(1)
        while absent := sorted(set(range(1, nodes)) - set(joined)):
            if time.monotonic() > deadline:
                who = ", ".join(map(str, absent))
                raise InputError(
                    f"machine {who} did not join in {JOIN_TIMEOUT_S} s; {rendezvous_store.advice}"
                )
            with suppress(OSError), ExitStack() as unless_known:
                sock = unless_known.enter_context(server.accept()[0])
                if (node := _authenticate(sock, key)) in absent:
                    joined[node] = _with_keepalive(sock)
                    on_failure.push(unless_known.pop_all())
        on_failure.pop_all()
    return [joined[node] for node in sorted(joined)]


def connect_to_first(rendezvous_store: RendezvousStore, node: int) -> socket.socket:
    """On any other machine: the connection to the first. Raises InputError."""
    deadline, why = time.monotonic() + JOIN_TIMEOUT_S, "it has not published its address"
    with closing(rendezvous_store):
        while time.monotonic() < deadline:
            # The address may be half written, or left by an earlier command in this allocation.
            try:
                address = msgspec.json.decode(rendezvous_store.read() or b"", type=_JoinAddress)
                return _with_keepalive(_connect(address, node))
            except msgspec.DecodeError:
                pass
            except OSError as error:
                why = f"{address.host}, port {address.port}: {error.strerror or error}"
            time.sleep(0.25)
    raise InputError(
        f"could not join the first machine in {JOIN_TIMEOUT_S} s ({why}); {rendezvous_store.advice}"
    )


def listen(host: str) -> socket.socket:
    """Listens on a free port, on every interface unless `host` is loopback, because a host name
    may resolve differently here than on the other machines."""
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


def _authenticate(sock: socket.socket, key: bytes) -> int:
    """The index of the connecting machine, or -1 if it does not have the key."""
    sock.settimeout(_HANDSHAKE_S)
    sock.sendall(challenge := os.urandom(_NONCE))
    index, theirs, proof = (_read(sock, size) for size in (_NODE.size, _NONCE, _NONCE))
    if not hmac.compare_digest(proof, _proof(key, b"guest" + challenge + index)):
        return -1
    sock.sendall(_proof(key, b"host" + theirs))
    return int(_NODE.unpack(index)[0])


def _connect(address: _JoinAddress, node: int) -> socket.socket:
    host, port, key = msgspec.structs.astuple(address)
    with ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.create_connection((host, port), _HANDSHAKE_S))
        index, challenge = _NODE.pack(node), os.urandom(_NONCE)
        sock.sendall(index + challenge + _proof(key, b"guest" + _read(sock, _NONCE) + index))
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


def _with_keepalive(sock: socket.socket) -> socket.socket:
    """Turns on TCP keep-alive, so that a broken link is noticed however busy the processes are."""
    sock.settimeout(None)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 3, "KEEPINTVL": 2, "USER_TIMEOUT": LINK_TIMEOUT_S * 1000}
    for name, value in options.items():
        if option := getattr(socket, f"TCP_{name}", None):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return sock
