"""One task's supervisor and worker, and the work itself. It follows runtime/worker/link.py and workloads/."""

from collections import deque

from msgspec.structs import replace

from notebook_slurm.lifecycle import messages
from notebook_slurm.lifecycle.events import ResultSaved
from notebook_slurm.lifecycle.leader.interface import Heard
from notebook_slurm.lifecycle.messages import AfterSave, CheckpointDetails, Failure, Gate, Role, SaveOrder
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.runtime.worker.gates import Gates
from tests.support.simulation.conditions import Fault, Work, patiently, sleep


class Interrupted(Exception):
    """The work has saved and must not go on."""


class Rank:
    def __init__(self, world, attempt, number, to_leader):
        self._plan, self._files, self._has = world.plan, world.folder.files, world.conditions.has
        self._attempt, self._number, self._to_leader = attempt, number, to_leader
        self._gates, self._gates_are_closed = Gates(), False
        self._after_save = None
        self._has_handler = self._sweep_is_over = self._handler_wants_exit = False
        self._saves = 0
        self._step = attempt.resumes_step
        self.inbox = deque()
        self.is_at_work = False  # whether its worker exists
        self.has_finished = False  # whether it has done all of its work, and said so
        self.will_raise = False

    def send(self, message, role=Role.WORKER):
        self._to_leader.append(Heard(role, self._number, message))

    def run(self):
        self.is_at_work = True
        for role in Role:
            self.send(messages.Hello(role, self._number, f"node{self._number}"), role)
        for _ in self._run_worker():
            yield
            while self.inbox and self.is_at_work:
                self._hear(self.inbox.popleft())
            if self._handler_wants_exit:
                self.exit(0)
            if not self.is_at_work:
                return
        self.exit(0)

    def exit(self, code):
        if self.is_at_work:
            self.is_at_work = False
            self.send(messages.Left())
            self.send(messages.WorkerExited(code, Failure(f"it exited with status {code}")), Role.SUPERVISOR)

    def vanish(self):
        if self.is_at_work:
            self.is_at_work = False
            self.send(messages.Left())
        self.send(messages.Left(), Role.SUPERVISOR)

    def _hear(self, message):
        match message:
            case messages.CloseGates():
                self._gates_are_closed = True
                self.send(messages.GatesClosed(self._gates.close()))
            case messages.OpenGates(orders):
                self._gates_are_closed = False
                self._gates.open(orders)
            case messages.GoOn(how):
                self._after_save = how
            case messages.Share():
                self._sweep_is_over = True
            case messages.Deliver():
                self._deliver(message)
            case messages.Kill():
                self.exit(-9)

    def _deliver(self, message):
        has_handler = self._has_handler and message.name == "USR1"
        self.send(messages.Delivered(message.id, has_handler))
        if has_handler:
            self._files[f"own-{self._number}"] = self._step
            self.send(messages.Handled(message.id))
            self._handler_wants_exit = self._plan.work is Work.SCRIPT_THAT_EXITS

    # The work

    def _run_worker(self):
        yield  # it is being unpacked
        try:
            yield from self._work()
        except Interrupted:
            self.send(messages.WorkEnded(was_interrupted=True))
        except ArithmeticError as error:
            self.send(messages.WorkEnded(Failure(repr(error))))
        else:
            self.has_finished = self._after_save is not AfterSave.STOP
            self.send(messages.WorkEnded())
        yield  # Python takes a moment to exit

    def _work(self):
        work = self._plan.work
        if work is Work.SWEEP and self._number:
            while not self._sweep_is_over:
                yield
        elif work is Work.SWEEP:
            try:
                yield from self._loop()
            finally:
                self.send(messages.Share("over", ""))
        elif work.has_save_signal:
            self._step, self._has_handler = self._files.get(f"own-{self._number}", 0), True
            yield from self._steps()
        else:
            yield from self._steps() if work is Work.FUNCTION else self._loop()
            yield from self._save_result()

    def _take_step(self):
        yield
        while self._has(Fault.STEPS_STALL):
            yield
        if self.will_raise:
            raise ArithmeticError
        self._step += 1

    def _steps(self):
        while self._step < self._plan.steps:
            yield from self._take_step()

    def _loop(self):
        self.send(messages.LoopBegan())
        while self._step < self._plan.steps:
            yield from self._take_step()
            while self._gates_are_closed:
                yield
            if due := self._gates.pass_through(Gate.STEP):
                how = yield from self._save(due[0].save)
                if how is AfterSave.EXIT:
                    raise Interrupted
                if how is AfterSave.STOP:
                    return

    def _write_part(self, order, name, details):
        file, error = f"{name}/{self._number}", "No space left" if self._has(Fault.SAVES_FAIL) else None
        if error is None:
            self._files[file] = self._step
        self.send(messages.PartSaved(order, name, {} if error else {file: 1}, error, details))

    def _save(self, order):
        self._saves += 1
        self._after_save = None if order.is_last else AfterSave.CONTINUE
        yield from sleep(self._number % 2)  # the parts do not arrive together
        if self._plan.work is Work.SWEEP:
            order = replace(order, parts=1)
        self._write_part(order, f"a{self._attempt.number}.{self._saves}", CheckpointDetails(self._step))
        while self._after_save is None:
            yield
        return self._after_save

    def _save_result(self):
        name = f"result-a{self._attempt.number}"
        if self._plan.work is Work.FIT:
            self._write_part(SaveOrder(Cause.RESULT), name, CheckpointDetails(self._step, keep=True, resumable=False))
        elif self._number == 0:
            yield from patiently(lambda: self._write_value(name))
        if self._number == 0:
            self.send(messages.Report(ResultSaved(name)))

    def _write_value(self, name):
        if self._has(Fault.SAVES_FAIL):
            raise OSError("No space left")
        self._files[f"{name}/0"] = self._step
