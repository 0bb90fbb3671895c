"""Running many small programs under the hook, each in a fork of one Python."""

import json
import subprocess
import sys

from tests.support.commands import ENVIRONMENT
from trainsweep.hook.link import HookConfig, Link

_EACH_CALL = """
import json, os, sys
from trainsweep.hook import patches
for call in sys.argv[1:]:
    if not (pid := os.fork()):
        value = eval(call)
        patches.observer.at_exit()
        print(json.dumps([call, os.getpid(), value]), flush=True)
        os._exit(0)
    assert not os.waitpid(pid, 0)[1], call
"""


def under_hook(folder, purpose, code, calls, **variables):
    """For each call, its `value` and the hook's last event of each name."""
    (folder / "program.py").write_text(code + _EACH_CALL)
    link = Link.create(folder / "link", HookConfig(purpose, seed=0))
    done = subprocess.run(
        [sys.executable, "program.py", *calls],
        cwd=folder,
        env=link.environment(ENVIRONMENT | variables),
        capture_output=True,
        text=True,
    )
    events = link.receive()
    link.close()
    assert done.returncode == 0, done.stderr
    assert [event for event in events if event["event"] == "fault"] == []
    return {
        call: {"value": value} | {event["event"]: event for event in events if event["pid"] == pid}
        for call, pid, value in map(json.loads, done.stdout.splitlines())
    }
