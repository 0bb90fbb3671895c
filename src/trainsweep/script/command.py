"""Running a command as if nothing stood between it and the shell."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

_PASSED_ON = {
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
_FROM_THE_KERNEL = 0x80


class Command:
    """Create it before any thread starts, so that every signal comes to `running`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})

    def start(self, arguments: Sequence[str]) -> int:
        """Returns its process id."""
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
        """Yields about that often, until the command ends."""
        while self.process.poll() is None:
            received = signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, seconds)
            # The terminal sends Ctrl-C to the command too, and a second one could cut its clean-up.
            if (
                received
                and received.si_signo in _PASSED_ON
                and received.si_code != _FROM_THE_KERNEL
            ):
                self.process.send_signal(received.si_signo)
            if self.process.poll() is None:
                yield

    @property
    def status(self) -> int:
        """As a shell reports it."""
        code = self.process.returncode
        return 128 - code if code < 0 else code
