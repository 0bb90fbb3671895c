"""What a child process can be asked to do, each with the record that it answers with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

from trainsweep.plan.workloads import WorkloadFacts
from trainsweep.result.readings import Readings

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Task(Generic[Answer]):
    """A request to a child. Its answer holds plain values, since it crosses a pipe as JSON."""

    answer: ClassVar[type]


@dataclass(frozen=True)
class DeviceFacts:
    machine: Mapping[str, Any]
    torch: Mapping[str, Any]
    uuids: Sequence[str]
    """Of the usable GPUs, from the chosen one on."""
    other_accelerator: str | None


@dataclass(frozen=True)
class DescribeDevice(Task[DeviceFacts]):
    answer = DeviceFacts


@dataclass(frozen=True)
class MeasuredLimits:
    limits: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class MeasureLimits(Task[MeasuredLimits]):
    answer = MeasuredLimits
    precisions: Sequence[str] = ()
    """Those to find the matmul rate in, unless the `is_whole` set of limits is wanted."""
    is_whole: bool = False
    load_seconds: float = 15.0
    """How long the GPUs are then kept busy."""


@dataclass(frozen=True)
class DescribeWorkload(Task[WorkloadFacts]):
    answer = WorkloadFacts
    arguments: Sequence[str] = ()
    """The names under `args.` that the workload's function must take."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to run a user's command."""

    words: Sequence[str]
    folder: str
    allowed: Sequence[str] = ()
    """Where it may write for real."""
    allow_network: bool = False
    confined: bool = True
    """False for our own loop on a workload, which runs as it does in its trials."""
    variables: Mapping[str, str] = field(default_factory=dict)
    timeout: float
    setup_timeout: float
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The settings to apply from outside."""
    baseline_changes: Mapping[str, Any] = field(default_factory=dict)
    """The same for the settings that a `Check` compares with."""
    evidence: Mapping[str, Any] = field(default_factory=dict)
    """From its first run, where a setting needs the lines that it found."""
    without: Sequence[Any] | None = None
    """A call to leave out: the user's file and line, and the function's file and name."""
    timed: str = "steps"
    """What a trial spans: `epochs`, `validations` (from one to another), or `steps` alone."""
    start: Literal["afresh", "parking", "forked"] = "afresh"
    """A `parking` start leaves a copy of the script in its keeper, for `forked` ones."""
    deadline: float = math.inf
    """On the monotonic clock."""


@dataclass(frozen=True, kw_only=True)
class Observed:
    """What the hook saw of a script as it stands."""

    settings: Mapping[str, Any]
    machine: Mapping[str, Any]
    uuids: Sequence[str]
    files: Sequence[str]
    has_loader: bool
    size: int | None
    shuffled: bool
    evidence: Mapping[str, Any]
    timed: str
    """The most that comes round soon enough for each trial to span it: see `Launch.timed`."""
    frameworks: Sequence[str]
    places: Mapping[str, Sequence[Any]]
    """For `loader`, `model` and `optimizer`, each file and line that has one, or None."""
    warnings: Sequence[str]
    saved_seconds: float | None = None
    """What a fork spares a trial. None where the script cannot be forked."""
    wait_share: float = 1.0
    """Of this run's time, for data."""
    speed: str | None = None
    """That of this run, roughly and in words."""
    epochs: int | None = None
    """Those that it asks for, where that is plain."""


@dataclass(frozen=True)
class DescribeCommand(Task[Observed]):
    answer = Observed
    finds_span: bool
    """Whether to run on until `timed` is known."""


@dataclass(frozen=True)
class Timed:
    seconds_per_sample: float
    weights: Sequence[float]
    """How many times each segment between two marks counts."""
    samples: float
    """In the weighted segments."""
    readings: Readings
    notes: list[str]


@dataclass(frozen=True)
class TimeTrial(Task[Timed]):
    answer = Timed
    number: int
    start: float
    """Where in the epoch to begin, as a share of it."""
    min_time: float
    far_slower: float = math.inf
    """Seconds for a sample, from which on it does the least that gives a figure."""
    whole_epochs: bool = False
    counts: bool = True
    """Whether to count a step's operators too, which takes one more update."""
    may_repeat: bool = False
    """Whether a command that never waits for data may get the same batches in every trial. They
    then have the same shapes, which a compile cache knows."""


@dataclass(frozen=True)
class Profiled:
    document: dict[str, Any]
    """As `profile --format json` prints it."""
    stacks: list[Any]
    """For a flame graph: each stack's frames from the outermost on, and its share of the time."""
    machine: dict[str, Any]
    evidence: dict[str, Any]
    timed: str = "steps"
    """What it spanned: see `Launch.timed`."""


@dataclass(frozen=True, kw_only=True)
class TakeProfile(Task[Profiled]):
    answer = Profiled
    seconds: float = 4.0
    """To sample for, at least."""
    after: float = 0.0
    """The seconds of training to let pass first."""
    between: bool = True
    """Whether to count validation, and all else that lies between epochs."""
    trace: str | None = None
    """Where to write a trace for Perfetto."""


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class TryFit(Task[Done]):
    """Show that the case survives full updates."""

    answer = Done


@dataclass(frozen=True)
class Learned:
    samples: int
    scores: list[float]
    wall_seconds: float | None
    """None if the target was not reached."""

    @property
    def epochs(self) -> int | None:
        return None if self.wall_seconds is None else len(self.scores)


@dataclass(frozen=True)
class Learn(Task[Learned]):
    """Train from scratch until the validation score reaches the target."""

    answer = Learned
    target: float
    max_epochs: int


@dataclass(frozen=True)
class Checked:
    agrees: bool | None
    """None if the check could not decide."""
    text: str | None = None
    """What differed and the usual remedy, or why it could not decide."""


@dataclass(frozen=True)
class Check(Task[Checked]):
    """Compare the job's batches and first updates with those that other settings give."""

    answer = Checked
    baseline: Mapping[str, Any]
    samples: int


@dataclass(frozen=True)
class Train(Task[Done]):
    """The real training of `trainsweep train`."""

    answer = Done
    epochs: int | None
    folder: str
    steps: int | None = None
    """The most updates. It or `epochs` is given, and the first to be reached ends the training."""
    explicit: Sequence[str] = ()
    """The settings that `--set` names, which are never left out for want of hardware."""
