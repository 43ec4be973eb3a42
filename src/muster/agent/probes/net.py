"""The node's addresses, a free port, and the two ends of a test of who can reach whom."""

import collections
import contextlib
import errno
import os
import re
import select
import socket
import struct
import time
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

from muster.agent.runtime import native

_RTM_NEWADDR, _RTM_GETADDR, _DUMP_REQUEST = 20, 22, 0x301
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_SCOPE_LINK = 253
_ETHERNET = "1"

_listeners: Dict[str, socket.socket] = {}


def addresses(unplugged: bool = False) -> List[Dict[str, Any]]:
    """The usable addresses of the interfaces that are up, and with `unplugged` of the others too.
    Netlink needs no `ip` program."""
    return _addresses(unplugged, on_link=False)


def link_local() -> List[str]:
    """Muster's own connections do not use these interfaces' link-local addresses, but NCCL can."""
    return sorted({entry["interface"] for entry in _addresses(False, on_link=True)})


def _addresses(unplugged: bool, on_link: bool) -> List[Dict[str, Any]]:
    found = []
    names = dict(socket.if_nameindex())
    routed = re.findall(r"(?m)^(\S+)\s+0{8}\s", native.read("/proc/net/route"))
    for message in _dump_addresses():
        family, prefix, _, scope, index = struct.unpack_from("=BBBBI", message)
        attributes = dict(_attributes(message[8:]))
        packed = attributes.get(_IFA_LOCAL) or attributes.get(_IFA_ADDRESS)
        folder = "/sys/class/net/" + names.get(index, "")
        down = native.read(folder + "/operstate") in ("down", "lowerlayerdown")
        if not packed or index not in names or (down and not unplugged):
            continue
        if (scope == _SCOPE_LINK) != on_link:
            continue
        speed, mtu = native.read(folder + "/speed"), native.read(folder + "/mtu")
        driver = "".join(re.findall(r"(?m)^DRIVER=(.*)", native.read(folder + "/device/uevent")))
        if driver.startswith("habanalabs"):
            speed = ""  # a Gaudi's own port is fast for the Gaudi, and not for the host's sockets
        found.append(
            {
                "interface": names[index],
                "address": socket.inet_ntop(family, packed),
                "prefix": prefix,
                "mbit_s": int(speed) if speed.isdigit() else 0,
                "mtu": int(mtu) if mtu.isdigit() else 0,
                "driver": driver,
                "roce": os.path.isdir(folder + "/device/infiniband")
                and native.read(folder + "/type") == _ETHERNET,
                "default_route": names[index] in routed,
            }
        )
    return found


def _dump_addresses() -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        link.send(struct.pack("=IHHII8x", 24, _RTM_GETADDR, _DUMP_REQUEST, 1, 0))
        while True:
            data = link.recv(1 << 16)
            while data:
                size, kind = struct.unpack_from("=IH", data)
                if kind != _RTM_NEWADDR:
                    return
                yield data[16:size]
                data = data[(size + 3) & ~3 :]


def _attributes(data: bytes) -> Iterator[Tuple[int, bytes]]:
    while len(data) >= 4:
        size, kind = struct.unpack_from("=HH", data)
        yield kind, data[4:size]
        data = data[max(4, (size + 3) & ~3) :]


def bound(port: int, kind: int = socket.SOCK_STREAM, reuse: bool = False) -> socket.socket:
    """A socket on every address of both families, or of IPv4 where that is all there is."""
    try:
        server = socket.socket(socket.AF_INET6, kind)
        server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        server = socket.socket(socket.AF_INET, kind)
    try:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        server.bind(("", port))
    except OSError:
        server.close()
        raise
    return server


# Runs that start side by side have not all opened theirs yet.
_given: "collections.deque[int]" = collections.deque(maxlen=256)


def free_port(taken: Sequence[int] = ()) -> int:
    """Below the ephemeral range, so that no outgoing connection takes it before the job does."""
    ephemeral = int((native.read("/proc/sys/net/ipv4/ip_local_port_range") or "32768").split()[0])
    for _ in range(50 if ephemeral > 21000 else 0):
        port = 20000 + int.from_bytes(os.urandom(4), "big") % (ephemeral - 20000)
        with contextlib.suppress(OSError), bound(port):
            if port not in _given and port not in taken:
                _given.append(port)
                return port
    with contextlib.ExitStack() as held:  # so that each is another
        servers = [held.enter_context(bound(0)) for _ in range(len(taken) + 1)]
        return min({int(server.getsockname()[1]) for server in servers} - set(taken))


def try_port(port: int) -> None:
    """Raises OSError if a server could not have the port."""
    bound(port, reuse=True).close()


def serve(key: str, server: socket.socket, on_peer: Callable[[socket.socket], None]) -> int:
    """Take connections until `stop_listening`. Returns the port."""
    _listeners[key] = server
    server.listen(4096)

    def greet(peer: socket.socket) -> None:
        with peer, contextlib.suppress(OSError):
            on_peer(peer)

    def accept() -> None:
        with server:
            while key in _listeners:
                with contextlib.suppress(OSError):
                    # A thread each, so that a stranger who says nothing keeps nobody waiting.
                    native.in_background(greet, server.accept()[0])

    port = int(server.getsockname()[1])
    native.in_background(accept)
    return port


def listen(token: str) -> int:
    """Say `token` to whoever connects, until `stop_listening`. Returns the port."""
    return serve(token, bound(0), lambda peer: peer.sendall(token.encode()))


def stop_listening(token: str) -> None:
    with contextlib.suppress(OSError, KeyError):
        _listeners.pop(token).shutdown(socket.SHUT_RDWR)


def reach(targets: List[str], port: int, token: str, timeout: float) -> Dict[str, Dict[str, str]]:
    """Try all `targets` at once. Gives each one's `source` and `peer` addresses, or its `error`.

    Hearing `token` proves that the right node answered: every node may have the same docker0.
    Once one target has answered, the silent ones get only a moment more.
    """
    results = {target: {"error": "no answer"} for target in targets}
    pending: Dict[int, Tuple[str, socket.socket]] = {}
    poller = select.poll()
    with contextlib.ExitStack() as sockets:
        for target in targets:
            try:
                client = sockets.enter_context(dial(target, port))
            except OSError as error:
                results[target] = {"error": error.strerror or str(error)}
            else:
                pending[client.fileno()] = target, client
                poller.register(client, select.POLLIN)
        deadline = time.monotonic() + timeout
        while pending and time.monotonic() < deadline:
            for descriptor, _ in poller.poll(max(0, deadline - time.monotonic()) * 1000):
                target, client = pending.pop(descriptor)
                poller.unregister(descriptor)
                peer, problem = _hear(client, token)
                if problem:
                    results[target] = {"error": problem}
                else:
                    results[target] = {"source": client.getsockname()[0], "peer": peer}
                    deadline = min(deadline, time.monotonic() + 0.3)
    return results


def dial(target: str, port: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    # A name as bytes spares Python the import of its IDNA codec.
    family, _, _, _, address = socket.getaddrinfo(native.fsencode(target), port, 0, kind)[0]
    client = socket.socket(family, kind)
    client.setblocking(False)
    code = client.connect_ex(address)
    if code not in (0, errno.EINPROGRESS):
        client.close()
        raise OSError(code, os.strerror(code))
    return client


def _hear(client: socket.socket, token: str) -> Tuple[str, Optional[str]]:
    try:
        right = client.recv(256) == token.encode()
        return client.getpeername()[0], None if right else "another machine answered"
    except OSError as error:
        return "", error.strerror or str(error)
