"""Why a command gave no figure, in a sentence."""

import re
import signal
from collections.abc import Collection
from dataclasses import dataclass, field

from trainsweep.hook.link import MOST_SKIPS
from trainsweep.process.causes import OUT_OF_MEMORY, known_cause

_LAST_LINES = 4
_HUB_OFFLINE = r"HF_HUB_OFFLINE|[Oo]ffline ?[Mm]ode|offline-mode|LocalEntryNotFound"
_UNRESOLVED = r"(?:Could not resolve host:|unable to resolve host address) \W?([\w.-]+)"
_REFUSED = r"Permission denied|PermissionDenied|cannot be opened|[Uu]nable to (create|open)"


class Stopped(Exception):
    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


@dataclass
class Blocked:
    """What a trial was kept from, in the order that it tried."""

    is_offline: bool
    paths: dict[str, None] = field(default_factory=dict)
    addresses: dict[str, None] = field(default_factory=dict)

    def notes(self, output: str = "") -> list[str]:
        return [*self.about_network(output), *self.about_files()]

    def about_files(self) -> list[str]:
        return [
            f"It was kept from writing outside its working folder, to {_some(self.paths)}. Point it"
            " into that folder, where writes go to a scratch copy. Or give the file's or its"
            " folder's full path to --allow-write, and it is written for real."
        ] * bool(self.paths)

    def about_network(self, output: str) -> list[str]:
        hub = ["the Hugging Face Hub"] * bool(self.is_offline and re.search(_HUB_OFFLINE, output))
        names = dict.fromkeys([*hub, *re.findall(_UNRESOLVED, output), *self.addresses])
        return [
            f"It tried to reach {_some(names)}, and a trial is kept from the network. If it"
            " downloads something, run it once first. Or pass --allow-network, and each trial sends"
            " and uploads whatever the script does."
        ] * bool(names and self.is_offline)


def _some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def failed(code: int, output: str, blocked: Blocked) -> Stopped:
    how = f"exited with status {code}" if code > 0 else f"was ended by {signal.Signals(-code).name}"
    said = f"The script {how}.{_last_lines(output)}"
    if re.search(OUT_OF_MEMORY, output[-3000:]):
        return Stopped("out_of_memory", f"Out of memory. {said}")
    was_refused = re.search(_REFUSED, output) or "trainsweep keeps" in output
    if causes := blocked.notes(output) if was_refused else blocked.about_network(output):
        return Stopped("failed", " ".join([*causes, said]))
    if re.search(_REFUSED, output[-1500:]):
        cause = "A trial may write only in its working folder. To let it write elsewhere, pass"
        return Stopped("failed", f"{said} {cause} --allow-write PATH.")
    if known := known_cause(output[-3000:]):
        return Stopped(known[0], f"{known[1]} {said}")
    if code == -signal.SIGKILL:
        said += " The usual cause is a lack of main memory."
    return Stopped("failed", said)


def ended(seen: Collection[str], steps: int, output: str, blocked: Blocked) -> Stopped:
    """For a command that ended well, but before there was a figure."""
    if steps:
        cause = (
            f"The script ended too soon: after {steps} step{'s' * (steps > 1)}, too little was left"
            " to time. Give it more epochs or steps."
        )
    else:
        cause = f"The script ended and {_lack(seen)}"
    written = "".join(f" {note}" for note in blocked.notes(output))
    return Stopped("failed", f"{cause}{written}{'' if steps else _last_lines(output)}")


def never_began(seen: Collection[str], seconds: float, idle: bool, output: str) -> Stopped:
    state = "The script sits idle, perhaps waiting for input," if idle else "The script still runs"
    return Stopped(
        "timeout",
        f"{state} after {seconds:.0f} s, and {_lack(seen)} If it is only slow to start, raise"
        f" --setup-timeout.{_last_lines(output)}",
    )


def stuck(steps: int, seconds: float, output: str) -> Stopped:
    return Stopped(
        "timeout",
        f"No progress for {seconds:g} s after {steps} steps. If it is slow and not stuck, raise"
        f" `timeout` in the scenario.{_last_lines(output)}",
    )


def overflowed() -> Stopped:
    return Stopped(
        "diverged",
        f"Its GradScaler skipped {MOST_SKIPS} updates in a row: the gradients are NaN or infinite.",
    )


def waits_for_input(output: str) -> Stopped:
    return Stopped(
        "failed",
        "The script waits for input, and a trial has nobody to give it. Pass the answer as an"
        f" argument, or pipe it in: sh -c 'yes | python train.py'.{_last_lines(output)}",
    )


def _lack(seen: Collection[str]) -> str:
    if "python" not in seen:
        return (
            "never imported torch in a Python that trainsweep could reach. That needs PYTHONPATH to"
            " get through, which python -I, python -E and containers prevent."
        )
    if "torch" not in seen:
        return "never imported torch."
    return "took no training step: no optimizer updated, and no backward pass ran."


def _last_lines(output: str) -> str:
    # torchrun ends with a summary that hides the rank's own error.
    own = re.split(
        r"^.*torch/distributed/elastic/.*\] (?:Sending process|failed \()", output, flags=re.M
    )[0]
    own = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\x08", "", own)
    own = re.sub(r'(?m)^ *File ".*/trainsweep/hook/.*\n(?: {4}.*\n)*', "", own)  # our own frames
    lines = (line.rstrip("\r").rpartition("\r")[2].strip() for line in own.split("\n"))
    last = [line[-300:] for line in lines if line.strip("^~ ")][-_LAST_LINES:]
    return f" Its last lines: {' | '.join(last)}" if last else ""
