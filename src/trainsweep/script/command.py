"""Running a child command with signals and exit status passed through, as a shell would."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from signal import SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2

_PASSED_ON = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}
_FROM_THE_KERNEL = 0x80


class Command:
    """A child process. Create it before any thread starts, so that `running` gets every signal."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, SIGCHLD})

    def start(self, arguments: Sequence[str]) -> int:
        """Start the command with the DataLoader hook on its PYTHONPATH. Returns its process id."""
        path = [str(Path(__file__).parent / "hook"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.process = subprocess.Popen(
            arguments,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(path), "TRAINSWEEP_WATCH": str(self._folder)},
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, self._mask),
        )
        return self.process.pid

    def running(self, seconds: float) -> Iterator[None]:
        """Forward signals to the command, and yield about every `seconds` until it ends."""
        while self.process.poll() is None:
            info = signal.sigtimedwait({*_PASSED_ON, SIGCHLD}, seconds)
            # The terminal sends Ctrl-C to the command too, and a second one could cut its clean-up.
            if info and info.si_signo in _PASSED_ON and info.si_code != _FROM_THE_KERNEL:
                self.process.send_signal(info.si_signo)
            if self.process.poll() is None:
                yield

    @property
    def status(self) -> int:
        """The exit status as a shell reports it: 128 + N after signal N."""
        code = self.process.returncode
        return 128 - code if code < 0 else code
