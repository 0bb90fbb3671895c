"""Running a child command with signals and exit status passed through, as a shell would."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from signal import SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2

from trainsweep.hook.link import Link
from trainsweep.textfile import printable

_PASSED_ON = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}
_FROM_THE_KERNEL = 0x80


class Command:
    """A child process. Create it before any thread starts, so that `running` gets every signal."""

    def __init__(self, link: Link, variables: Mapping[str, str] | None = None) -> None:
        self._environment = link.environment({**os.environ, **(variables or {})})
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, SIGCHLD})

    def start(self, arguments: Sequence[str]) -> int:
        """Start the command under the hook, and return its process id. Exits as a shell would."""
        try:
            return self._start(arguments)
        except OSError as error:
            print(
                f"error: cannot run {printable(arguments[0])}: {error.strerror}.", file=sys.stderr
            )
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)

    def _start(self, arguments: Sequence[str]) -> int:
        self.process = subprocess.Popen(
            arguments,
            env=self._environment,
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
