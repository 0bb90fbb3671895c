"""The launchers of several nodes, as threads on loopback."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainsweep.cluster.peers import Peers
from trainsweep.errors import InputError
from trainsweep.process.jobs import Ranks
from trainsweep.result.header import RunHeader
from trainsweep.result.journal import Trial

MACHINE = {"nodes": 2, "gpus": ["A"], "cpu": "x", "torch": "2"}
HEADER = {
    "version": "1",
    "scenario": {"seed": 0},
    "label": "",
    "cases": [{"name": "w", "params": {}, "cell": {}}],
    "code": {"w": "1"},
    "data": {"w": {"size": 8, "fingerprint": "a"}},
    "machine": MACHINE,
}
OTHER_SAMPLES = {"data": {"w": {"size": 8, "fingerprint": "b"}}}


def on_nodes(headers, then=None, *, nodes=None, seconds=30):
    """For each node, its error, or else what `then` or the meeting returned."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def launcher(node):
        place = Ranks(nodes=nodes or len(headers), node=node, host="127.0.0.1", port=port)
        with contextlib.closing(Peers(place)) as peers:
            try:
                warnings = peers.meet(RunHeader.from_document(headers[node]), seconds)
                return then(node, peers) if then else warnings
            except InputError as error:
                return str(error)

    with ThreadPoolExecutor(len(headers)) as pool:
        return list(pool.map(launcher, headers))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"scenario": {"seed": 3}}, "the scenario or options"),
        ({"cases": []}, "the selection of cases"),
        ({"code": {"w": "2"}}, "the workload's code"),
        ({"data": {"w": {"size": 9, "fingerprint": "a"}}}, "the data"),
        (OTHER_SAMPLES, "the data"),
        ({"machine": MACHINE | {"gpus": ["A", "A"]}}, "the machine (gpus)"),
    ],
)
def test_every_node_refuses_one_that_would_run_something_else(change, named):
    for error in on_nodes({0: HEADER, 1: HEADER, 2: HEADER | change}):
        assert error.startswith(f"node 2 differs from node 0 in {named}.")


def test_another_cpu_is_only_a_warning():
    other = HEADER | OTHER_SAMPLES | {"machine": MACHINE | {"cpu": "y"}}
    assert on_nodes({0: HEADER, 1: HEADER}) == [[], []]
    assert on_nodes({0: HEADER, 1: other})[0] == [
        "Node 1 has another CPU. The result names that of node 0."
    ]


@pytest.mark.parametrize(("present", "absent"), [(0, 1), (1, 0)])
def test_a_node_that_never_comes_is_named(present, absent):
    (error,) = on_nodes({present: HEADER}, nodes=2, seconds=0.1)
    assert error.startswith(f"node {absent} did not come")


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_node_that_leaves_is_named(leaver):
    ends = on_nodes({0: HEADER, 1: HEADER}, lambda node, peers: node == leaver or peers.gather(0))
    assert ends[1 - leaver].startswith(f"node {leaver} has left the run")


def test_all_nodes_record_the_error_of_the_rank_at_fault():
    endings = {
        "failed": "Rank 0: RuntimeError: Connection closed by peer",
        "ok": None,
        "timeout": "No progress for 5 s",
        "out_of_memory": "Rank 3: Out of memory.",
    }
    trials = [Trial(case="c", number=0, status=s, reason=r) for s, r in endings.items()]
    ends = on_nodes(dict.fromkeys(range(4), HEADER), lambda node, peers: peers.settle(trials[node]))
    assert ends == [trials[3]] * 4
