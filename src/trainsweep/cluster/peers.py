"""Sockets between the nodes of a run, to agree on what is run and on how each trial ended."""

import contextlib
import json
import re
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from trainsweep.errors import InputError, NodeLeft
from trainsweep.process.jobs import PEER_GONE, Ranks
from trainsweep.result.header import RunHeader, differences
from trainsweep.result.journal import Trial

_GREETING_SECONDS = 5
_KEEPALIVE_SECONDS = 10
_MUST_MATCH = ("machine.nodes", "machine.gpus", "machine.torch")
_LONGEST_GREETING = 100


class _Link:
    """JSON lines, to one other node."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._lines = connection, connection.makefile("rb")
        # A wait has no limit, as a peer's trials have their own. This notices a machine that died.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, _KEEPALIVE_SECONDS)

    def send(self, value: Any) -> None:
        self.connection.sendall(json.dumps(value).encode() + b"\n")

    def receive(self, limit: int = -1) -> Any:
        return json.loads(self._lines.readline(limit))

    def is_broken(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def close(self) -> None:
        self._lines.close()
        self.connection.close()


class Peers:
    """Connections to the other nodes: node 0 has one to each, and they have one to node 0."""

    def __init__(self, place: Ranks) -> None:
        self._place = place
        self._links: dict[int, _Link] = {}

    def meet(self, header: RunHeader, seconds: float) -> list[str]:
        """Connect to the other nodes and check that they would run the same. Returns warnings."""
        place = self._place
        address = f"{place.host}:{place.port}"
        print(
            f"Waiting up to {seconds:g} s for all {place.nodes} nodes, at {address}.",
            file=sys.stderr,
        )
        (self._connect if place.node else self._listen)(time.monotonic() + seconds)
        first, *others = map(RunHeader.from_document, self.gather(header.to_document()))
        warnings = []
        for node, other in enumerate(others, start=1):
            found = differences(first, other)
            if "machine.cpu" in found:
                warnings.append(f"Node {node} has another CPU. The result names that of node 0.")
            if words := [v for k, v in found.items() if "." not in k or k in _MUST_MATCH]:
                raise InputError(
                    f"node {node} differs from node 0 in {' and '.join(words)}. Run the same"
                    " command, on the same files, on like nodes."
                )
        return warnings

    def gather(self, value: Any) -> list[Any]:
        """Exchange a value with all nodes, like `all_gather`. Blocks until all have sent one."""
        node = 0
        try:
            if self._place.node:
                self._links[0].send(value)
                return list(self._links[0].receive())
            values = [value]
            for node in sorted(self._links):
                values.append(self._links[node].receive())
            for node in self._links:
                self._links[node].send(values)
        except (OSError, ValueError):
            raise NodeLeft(node) from None
        return values

    def require_present(self) -> None:
        for node, link in self._links.items():
            if link.is_broken():
                raise NodeLeft(node)

    def catch_up(self, trials: Sequence[Trial]) -> list[Trial]:
        """Send node 0's finished trials to the other nodes, which have no journal to resume."""
        first = self.gather([asdict(trial) for trial in trials])[0]
        return [Trial(**trial) for trial in first] if self._place.node else []

    def settle(self, trial: Trial) -> Trial:
        """Return the trial as all nodes agree on it: if any failed, with the original error."""

        def cause_first(ending: list[str]) -> tuple[bool, bool, bool]:
            status, reason = ending
            return status == "ok", bool(re.search(PEER_GONE, reason)), not reason.startswith("Rank")

        status, reason = min(self.gather([trial.status, trial.reason or ""]), key=cause_first)
        if (status, reason) == (trial.status, trial.reason or ""):
            return trial
        return Trial(case=trial.case, number=trial.number, status=status, reason=reason)

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _listen(self, deadline: float) -> None:
        place = self._place
        with _server(place) as server:
            while missing := sorted(set(range(1, place.nodes)) - set(self._links)):
                server.settimeout(max(deadline - time.monotonic(), 0.001))
                try:
                    link = _Link(server.accept()[0])
                except TimeoutError:
                    raise _absent(f"node {', '.join(map(str, missing))}", place) from None
                link.connection.settimeout(_GREETING_SECONDS)
                try:
                    node = int(link.receive(_LONGEST_GREETING)["node"])
                except (OSError, ValueError, TypeError, KeyError):  # not one of ours
                    link.close()
                    continue
                if node not in missing:
                    link.close()
                    raise InputError(
                        f"a node came with --node-rank {node}, which is taken or too large for"
                        f" --nodes {place.nodes}."
                    )
                link.connection.settimeout(None)
                self._links[node] = link

    def _connect(self, deadline: float) -> None:
        place = self._place
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):  # node 0 may not be listening yet
                address = place.host.strip("[]"), place.port
                link = _Link(socket.create_connection(address, _GREETING_SECONDS))
                link.connection.settimeout(None)
                link.send({"node": place.node})
                self._links[0] = link
                return
            time.sleep(0.2)
        raise _absent("node 0", place)


def _server(place: Ranks) -> socket.socket:
    """Listen on every interface, as torchrun does: on its own host, a name may mean loopback."""
    try:
        if place.host.startswith("127."):
            return socket.create_server((place.host, place.port))
        if not socket.has_dualstack_ipv6():
            return socket.create_server(("", place.port))
        return socket.create_server(("", place.port), family=socket.AF_INET6, dualstack_ipv6=True)
    except OSError as error:
        raise InputError(
            f"cannot listen on port {place.port}: {error.strerror}. Is another node also node 0?"
            " Otherwise choose another port in --rendezvous."
        ) from None


def _absent(who: str, place: Ranks) -> InputError:
    return InputError(
        f"{who} did not come to {place.host}:{place.port}. Start the same command on each node, and"
        " check that the port is open. To wait longer, raise `setup_timeout` in the scenario."
    )
