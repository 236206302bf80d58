"""The leader's decisions: stimuli go in, and instructions come out.

An attempt runs until the work returns or fails, or until something gives the leader an *intent* to end it: a request,
the time limit or SIGTERM. With an intent, the leader orders a last save. When that is done it tells the workers to
exit, and once they have, aftermath.py works out how the attempt ended.

Nothing here requeues a job. lifecycle/ending.py decides whether the run goes on, and runtime/conclusion.py sees to it.
lifecycle/states.py follows a preemption through all of these.
"""

import math
from dataclasses import replace

from notebook_slurm.lifecycle import messages
from notebook_slurm.lifecycle.controls import CANNOT_SAVE, JOB_IS_TOO_OLD, LEADERS_ACTIONS
from notebook_slurm.lifecycle.ending import Ending
from notebook_slurm.lifecycle.events import Answer, Interruption, Request, ResultSaved, SavingEnabled
from notebook_slurm.lifecycle.leader import interface
from notebook_slurm.lifecycle.leader.aftermath import Aftermath
from notebook_slurm.lifecycle.leader.agreement import Agreement
from notebook_slurm.lifecycle.leader.clock import Clock
from notebook_slurm.lifecycle.leader.intent import Intent
from notebook_slurm.lifecycle.leader.interface import Context, FindCause, Instruction, Setup, Stimulus
from notebook_slurm.lifecycle.leader.ranks import Ranks
from notebook_slurm.lifecycle.leader.saving import Save, Saver, SignalSaver, StepSaver
from notebook_slurm.lifecycle.leader.signals import Delivery, Signals
from notebook_slurm.lifecycle.leader.stacks import StackRequests
from notebook_slurm.lifecycle.messages import AfterSave, Role, Signal
from notebook_slurm.lifecycle.states import Action, Cause, Outcome

JOIN_SECONDS = 360  # for every task to start, which may have to wait for the storage
LAST_JOIN_SECONDS = 2  # after SIGTERM, which ends the tasks that have not started
FAILURE_SECONDS = 0.5  # after a failure, to hear from the rank that caused it
KILL_SECONDS = 10  # for a node to confirm a kill
CANCEL_SECONDS = 10  # for a cancelled run to save
SIGTERM_SECONDS = 2  # after a cancel, for the SIGTERM that should follow
RETRY_SECONDS = 5  # between tries of a save for the time limit
LONGEST_RETRYING_SECONDS = 330  # as long as any other fault of the storage is waited out


class Leader:
    """The state of one attempt. Give it every stimulus through `handle` until it `is_over`, then ask for `ending`."""

    def __init__(self, setup: Setup, now: float) -> None:
        self._context = context = Context(setup, now)
        self._setup = setup
        self._began = now
        self._ranks = Ranks(context)
        self._agreement = Agreement(context)
        self._signals = Signals(context, self._agreement)
        self._stacks = StackRequests(context)
        self._clock = Clock(context)
        self._step_saver = StepSaver(context, self._agreement)
        self._saver: Saver = self._step_saver
        if setup.save_signal:
            self._saver = SignalSaver(context, self._signals, setup.save_signal)

        self._can_save = setup.can_save
        self._has_saved = False
        self._result: str | None = None
        self._shared: list[messages.Share] = []  # kept for workers that join later
        self._new_requests: list[Request] = []
        self._checkpoint_requests: list[str] = []
        self._ending_requests: list[str] = []  # the ids of the requests to requeue, pause or stop

        self._intent: Intent | None = None
        self._last_save: Save | None = None  # the one that ends the attempt
        self._unreported_save: Save | None = None  # its line for the history waits for the cause to be found
        self._retrying_since: float | None = None  # when a last save first failed
        self._next_try = -math.inf
        self._open_questions = 0  # each FindCause that has not been answered yet
        self._warning: Cause | None = None  # why the scheduler has warned the job
        self._terminated_at: float | None = None
        self._cancelled_at: float | None = None
        self._sigterm_is_from_scheduler = False
        self._sigterm_delivery: Delivery | None = None
        self._kill_at = math.inf
        self._killed_at: float | None = None

    def handle(self, stimulus: Stimulus, now: float) -> list[Instruction]:
        """Take in what has happened, and return what to do about it."""
        self._context.now = now
        match stimulus:
            case interface.EndedByUser():
                self._cancel()
            case interface.Heard():
                self._hear(stimulus)
            case interface.Requested(request) if request.attempt == self._setup.attempt:
                self._new_requests.append(request)
            case interface.Superseded():
                self._kill_in(0)
            case interface.CauseFound():
                self._learn_cause(stimulus)
            case interface.DeadlineFound():
                self._clock.hear(stimulus)
            case interface.Tick():
                self._advance()
        instructions, self._context.instructions = self._context.instructions, []
        return instructions

    def _advance(self) -> None:
        now = self._context.now
        self._clock.advance()
        # After a cancel, no SIGTERM comes if the scheduler is down, so the leader acts as if one had come.
        # It waits a moment first, or the work's handler would get two.
        wait = SIGTERM_SECONDS if self._setup.sigterm_follows_cancel else 0
        if self._cancelled_at is not None and self._terminated_at is None and now - self._cancelled_at >= wait:
            self._terminate(Cause.CANCELLED)
        if self._ranks.have_all_joined:
            while self._new_requests:
                self._act_on(self._new_requests.pop(0))
            self._signals.report()
            self._stacks.report()
            self._keep_saving()
        elif now - self._began > (JOIN_SECONDS if self._terminated_at is None else LAST_JOIN_SECONDS):
            self._kill_in(0)
        self._kill_if_due()

    # What the ranks say

    def _hear(self, heard: interface.Heard) -> None:
        context, rank = self._context, heard.rank
        self._ranks.hear(heard)
        match message := heard.message:
            case messages.Signalled(signal):
                self._signalled(signal, rank)
            case messages.GatesClosed(passes):
                self._agreement.hear(rank, passes)
            case messages.PartSaved():
                self._step_saver.hear(rank, message)
            case messages.Delivered() | messages.Handled():
                self._signals.hear(rank, message)
            case messages.Left() if heard.role is Role.WORKER:
                self._agreement.hear(rank, {})
                self._signals.hear(rank, message)
            case messages.LoopBegan() if rank == 0:
                self._clock.restart_interval()
                if not self._can_save:
                    self._can_save = True
                    context.record(SavingEnabled())
            case messages.Stacks():
                self._stacks.hear(rank, message)
            case messages.Report(event):
                if isinstance(event, ResultSaved):
                    self._result = event.name
                context.record(event)
            case messages.Share():
                self._shared.append(message)
                context.tell_workers(message)
            case messages.Hello() if heard.role is Role.WORKER:
                for shared in self._shared:
                    context.tell_workers(shared, [rank])
            case messages.Relay(ranks):
                context.tell_workers(message, ranks)

    # Reasons to end

    def _signalled(self, signal: Signal, rank: int) -> None:
        """USR1 is the user's own signal, and USR2 is Slurm's warning. TERM and INT both end the attempt."""
        if signal is Signal.USR1:
            self._signals.pass_on_from_outside(signal, rank)
        elif signal is Signal.USR2:
            if self._warning is None:
                self._warning = Cause.TIME_LIMIT
                self._ask_for_cause(after_sigterm=False)  # a site may announce preemption with the same signal
            if self._setup.traits.hosts_runs:
                self._signals.deliver(signal, [rank])  # a session passes the warning on to its run
        elif self._terminated_at is None:
            self._sigterm_is_from_scheduler = True
            if self._cancelled_at is None:
                self._terminate(Cause.UNEXPLAINED_SIGTERM)
                self._ask_for_cause(after_sigterm=True)
            else:
                self._terminate(Cause.CANCELLED)

    def _terminate(self, cause: Cause) -> None:
        self._terminated_at = self._context.now
        self._intend(Intent(Outcome.TERMINATED, cause))

    def _cancel(self) -> None:
        if self._cancelled_at is None:
            self._cancelled_at = self._context.now
            self._kill_in(CANCEL_SECONDS)

    def _ask_for_cause(self, after_sigterm: bool) -> None:
        """Have the scheduler asked why it signalled. That can take seconds, so the save does not wait for it."""
        self._open_questions += 1
        self._context.do(FindCause(after_sigterm))

    def _learn_cause(self, found: interface.CauseFound) -> None:
        """Replace the cause that was assumed when the signal came with the one that the scheduler gives."""
        self._open_questions -= 1
        intent = self._intent
        if found.after_sigterm:
            if found.cause and intent and intent.cause is Cause.UNEXPLAINED_SIGTERM:
                self._intend(Intent(Outcome.TERMINATED, found.cause))
            if found.seconds_to_save is not None and self._terminated_at is not None:
                self._kill_in(self._terminated_at + found.seconds_to_save - self._context.now)
        elif found.cause is Cause.PREEMPTED:
            self._warning = Cause.PREEMPTED
            if intent and intent.outcome is Outcome.REQUEUING:
                self._intend(Intent(Outcome.TERMINATED, Cause.PREEMPTED))
        self._report_last_save()

    def _intend(self, intent: Intent) -> None:
        """Take up an intent, unless the one that the leader has already outranks it."""
        earlier = self._intent
        if earlier and earlier.outranks(intent):
            return
        if earlier and intent.outcome is Outcome.STOPPED and self._last_save:
            return  # the workers have been told to exit already, so no result will come
        self._intent = replace(intent, options=intent.options or (earlier.options if earlier else None))
        self._context.record(Interruption(intent.cause))
        if self._saver.current and self._saver.current.is_last:
            self._saver.current.cause = intent.cause

    def _act_on(self, request: Request) -> None:
        action = request.action
        if action not in LEADERS_ACTIONS:
            self._context.record(Answer(request.id, error=JOB_IS_TOO_OLD))
        elif action is Action.SIGNAL:
            self._signals.send_for_user(request.id, str(request.name), request.rank)
        elif action is Action.STACKS:
            self._stacks.begin(request.id)
        elif action is Action.STOP_TRIAL:
            self._context.tell_workers(messages.Ask(request), [0])
        elif not self._can_save:
            self._context.record(Answer(request.id, error=CANNOT_SAVE))
        elif action is Action.CHECKPOINT:
            self._checkpoint_requests.append(request.id)
        else:
            self._ending_requests.append(request.id)
            self._intend(Intent.of_request(request))

    # Saving

    def _keep_saving(self) -> None:
        """Finish the save that is under way if it is done, or begin one if one is wanted."""
        if self._last_save or self._killed_at is not None:
            return
        if not self._can_save:
            self._end_without_saving()
            return
        self._watch_time_limit()
        self._saver.advance()
        if (save := self._saver.current) is None:
            self._begin_save_if_wanted()
        elif save.is_done:
            self._saver.current = None
            self._finish_save(save)

    def _watch_time_limit(self) -> None:
        if self._intent:
            return
        save_seconds = self._setup.save_grace if self._setup.save_signal else self._step_saver.longest_save
        if self._warning is Cause.PREEMPTED:
            self._intend(Intent(Outcome.TERMINATED, Cause.PREEMPTED))
        elif self._warning or self._clock.limit_is_near(save_seconds):
            self._intend(Intent(Outcome.REQUEUING, Cause.TIME_LIMIT))

    def _begin_save_if_wanted(self) -> None:
        now, requests = self._context.now, self._checkpoint_requests
        if self._intent:
            if now < self._next_try and self._terminated_at is None:
                return
            self._saver.begin(Save(self._intent.cause, now, is_last=True, requests=requests))
        elif requests:
            self._saver.begin(Save(Cause.CHECKPOINT_ASKED, now, requests=requests))
        elif self._saver is self._step_saver and self._clock.checkpoint_is_due(self._step_saver.longest_save):
            self._saver.begin(Save(Cause.PERIODIC, now))
        self._checkpoint_requests = []

    def _end_without_saving(self) -> None:
        """Work that cannot save gets SIGTERM as it would without us: its handler runs, or it dies."""
        if self._terminated_at is not None and self._sigterm_delivery is None:
            self._sigterm_delivery = self._signals.deliver(Signal.TERM, None, self._sigterm_is_from_scheduler)
        if (delivery := self._sigterm_delivery) and not delivery.unanswered and not delivery.handlers:
            self._kill_in(0)

    def _finish_save(self, save: Save) -> None:
        self._clock.restart_interval()
        self._has_saved |= save.has_succeeded
        if not save.is_last or self._intent is None:
            self._report(save)
        elif save.error and self._can_go_on():
            self._go_on_after_failed_save(save, self._intent)
        else:
            self._last_save = self._unreported_save = save
            self._report_last_save()
            how = AfterSave.STOP if self._intent.outcome is Outcome.STOPPED else AfterSave.EXIT
            self._context.tell_workers(messages.GoOn(how))
            if save.name is None and not save.error:  # then no worker is waiting to be told
                self._kill_in(0)
        error = "the run was interrupted before its first step" if save.was_needless else save.error
        for request in save.requests:
            self._context.record(Answer(request, value=save.name, error=error))

    def _can_go_on(self) -> bool:
        """Return whether training can go on after a last save has failed, so that a later one may succeed."""
        if self._terminated_at is not None or not self._setup.traits.can_go_on_after_last_save:
            return False
        if self._intent and self._intent.is_users and not self._warning:
            return True
        if self._retrying_since is not None and self._context.now - self._retrying_since > LONGEST_RETRYING_SECONDS:
            return False
        return self._clock.has_time_for(RETRY_SECONDS + self._step_saver.longest_save)

    def _go_on_after_failed_save(self, save: Save, intent: Intent) -> None:
        """Call off the user's request, or plan another try. Ending now would lose the steps since the last save."""
        context = self._context
        if intent.is_users and not self._warning:
            self._report(save)
            for request in self._ending_requests:
                context.record(Answer(request, error=f"the save failed ({save.error}), so training goes on"))
            self._intent, self._ending_requests = None, []
            context.record(Interruption(None))
        else:
            if self._retrying_since is None:
                self._retrying_since = context.now
                context.note(
                    f"{intent.cause}: the save failed ({save.error}); training goes on while it is tried again"
                )
            self._next_try = context.now + RETRY_SECONDS
        context.tell_workers(messages.GoOn(AfterSave.CONTINUE))

    def _report_last_save(self) -> None:
        if self._unreported_save and self._intent and not self._open_questions:
            self._report(replace(self._unreported_save, cause=self._intent.cause))
            self._unreported_save = None

    def _report(self, save: Save) -> None:
        if text := save.describe(self._setup.traits.counts_steps):
            self._context.note(text)

    # Ending

    def _kill_in(self, seconds: float) -> None:
        """Have the ranks killed after this long, unless they are to be killed sooner already."""
        self._kill_at = min(self._kill_at, self._context.now + seconds)

    def _kill_if_due(self) -> None:
        ranks, seconds_to_exit = self._ranks, self._setup.traits.seconds_to_exit
        if (ranks.first_failure() and not self._saver.may_make_work_exit) or any(rank.is_lost for rank in ranks.each):
            self._kill_in(FAILURE_SECONDS)
        if ranks.have_all_ended and seconds_to_exit is not None:
            self._kill_in(seconds_to_exit)
        if self._context.now >= self._kill_at and self._killed_at is None:
            self._killed_at = self._context.now
            for rank in ranks.each:
                rank.was_killed = rank.exit is None
            self._context.tell_supervisors(messages.Kill())

    @property
    def is_over(self) -> bool:
        """Whether there is nothing more to wait for. Ask after a Tick."""
        ranks = self._ranks.each
        if self._open_questions:
            return False
        if self._killed_at is None:
            return all(rank.is_gone for rank in ranks)
        awaited = [rank for rank in ranks if rank.joined and not rank.is_gone and not rank.is_lost]
        return not awaited or self._context.now - self._killed_at > KILL_SECONDS

    def ending(self) -> tuple[Ending, str | None]:
        """Return how the attempt ended, and a line for the history if there is more to say. Ask once it `is_over`."""
        return Aftermath(
            setup=self._setup,
            ranks=self._ranks,
            intent=self._intent,
            last_save=self._last_save,
            was_terminated=self._terminated_at is not None,
            save_handler_has_run=self._saver.may_make_work_exit or self._saver.has_made_work_exit,
            sigterm_handler_has_run=bool(self._sigterm_delivery and self._sigterm_delivery.handlers),
            has_saved=self._has_saved,
            checkpoints=self._step_saver.checkpoints.keys(),
            last_save_error=self._step_saver.last_error,
            result=self._result,
        ).ending()
