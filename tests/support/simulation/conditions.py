"""What is run and where, what time it is, and which faults are present."""

from dataclasses import dataclass
from enum import Enum, auto

from notebook_slurm.lifecycle.kinds import Kind


class Work(Enum):
    FIT = auto()
    LOOP = auto()  # a function that loops over job.steps
    FUNCTION = auto()  # one that has no way to save
    SCRIPT = auto()  # it saves in its handler for save_signal, and goes on
    SCRIPT_THAT_EXITS = auto()  # it saves in that handler, and exits with status 0
    SWEEP = auto()

    @property
    def kind(self):
        if self.has_save_signal:
            return Kind.SCRIPT
        return {Work.FIT: Kind.FIT, Work.SWEEP: Kind.SWEEP}.get(self, Kind.FUNCTION)

    @property
    def has_save_signal(self):
        return self in (Work.SCRIPT, Work.SCRIPT_THAT_EXITS)


@dataclass(frozen=True)
class Plan:
    work: Work = Work.FIT
    ranks: int = 1
    steps: int = 20
    checkpoint_every: int = 4
    max_requeues: int = 20
    site_requeues: bool = True  # jobs that are preempted or lose a node
    seed: int = 0  # for the order of turns


class Fault(Enum):
    SAVES_FAIL = auto()
    STEPS_STALL = auto()
    JOB_CANNOT_READ = auto()
    JOB_CANNOT_WRITE = auto()
    JOBS_WRITES_SEEM_TO_FAIL = auto()  # though they get through, so that they are repeated
    USERS_CANNOT_READ = auto()
    USERS_CANNOT_WRITE = auto()
    USERS_SEE_OLD_FILES = auto()  # as behind NFS, unless they hold the run's lock
    CONTROLLER_IS_AWAY = auto()
    SBATCH_REPLIES_ARE_LOST = auto()
    SBATCH_REFUSES = auto()
    SLURM_WILL_NOT_REQUEUE = auto()


class Conditions:
    def __init__(self):
        self.now = 1
        self._fault_ends = {}

    def begin(self, fault, seconds):
        self._fault_ends[fault] = self.now + seconds

    def has(self, fault):
        return self.now < self._fault_ends.get(fault, 0)

    @property
    def are_calm(self):
        return not any(map(self.has, self._fault_ends))


def sleep(seconds):
    for _ in range(seconds):
        yield


def patiently(action):
    """Call `action` every second until the storage lets it through."""
    while True:
        try:
            return action()
        except OSError:
            yield
