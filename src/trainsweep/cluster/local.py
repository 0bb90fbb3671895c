"""`run` on this machine, alone or as one of `--nodes`."""

from trainsweep.cluster.peers import Peers
from trainsweep.run.plan import RunPlan
from trainsweep.run.plugin import SweepPlugin
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner
from trainsweep.run.under_pytest import run_pytest


def run_locally(request: Request, keyword: str, *, dry_run: bool) -> tuple[RunPlan, SweepPlugin]:
    peers = Peers(request.nodes) if request.nodes.nodes > 1 else None
    with Runner(request) as runner:
        return runner.plan, run_pytest(runner, keyword, peers, collect_only=dry_run)
