"""Registers the magics for `%load_ext notebook_slurm`. What a magic needs is imported when it is first used."""

from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand

from notebook_slurm.client.submit import current_cell
from notebook_slurm.ui.magics import completion

if TYPE_CHECKING:
    from notebook_slurm.client.run import Run


@magics_class
class SlurmMagics(Magics):
    shell: InteractiveShell

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_fit(self, line: str, local_ns: dict[str, Any] | None = None) -> "Run | None":
        """Train a LightningModule in a Slurm job, show its panel, and return the Run.

        Usage:
            %slurm_fit model [data] [trainer] [options]

        Examples:
            run = %slurm_fit model
            run = %slurm_fit model dm trainer --gpus 4 --time 8h
            run = %slurm_fit model train_loader val_loader --max-epochs 20 --nodes 2

        The arguments are Python expressions, and are told apart by their types. A dict
        is taken as a Trainer's arguments. If you name no Trainer, or no data for a model
        without loaders of its own, the notebook's only Trainer or DataModule is used.

        Options are sbatch's, such as --gpus, --time and --partition. The others include:
            --name NAME              Name the run.
            --profile NAME           Use a named set of options from a settings file.
            --setup LINE             Run a shell line first, such as "module load cuda".
            --max-epochs N           Override the Trainer's max_epochs.
            --max-steps N            Override the Trainer's max_steps.
            --ckpt-path PATH         Start from this Lightning checkpoint.
            --checkpoint-every TIME  Save this often. The default is 15m.
            --max-requeues N         Requeue at most N times at the time limit.
            --after RUN              Start once that run has completed.
            --python PATH            Run the tasks with another interpreter.
            --wrapper COMMAND        Put a command, such as a container's, before Python.
            --local                  Run on this machine, without Slurm.
            --check                  Try the work here before it is queued.
            --dry-run                Print the job script, and submit nothing.
            --wait                   Block until the run has ended.

        An option's value may use the notebook's variables, as $name or {expression}.
        """
        from notebook_slurm.ui.magics import fit_magic, parse_line

        parsed = parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_fit.__doc__)
        return fit_magic.run(parsed)

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_tune(self, line: str, local_ns: dict[str, Any] | None = None) -> "Run | None":
        """Run a Ray Tune sweep in a Slurm job, show its panel, and return the Sweep.

        Usage:
            %slurm_tune trainable space [data] [trainer] [options]

        Examples:
            sweep = %slurm_tune objective space --samples 64 --metric loss --mode min -c 32
            sweep = %slurm_tune Net space dm --metric val_loss --mode min --scheduler asha

        The trainable is a function of a config, a LightningModule class, a Trainable
        class or a TorchTrainer. The job starts a Ray cluster of its own.

        Options are those of %slurm_fit, and these:
            --samples N         Draw this many samples from the search space.
            --metric NAME       Compare the trials by this metric.
            --mode MODE         Say whether its min or its max is best.
            --scheduler NAME    Use asha, pbt or a scheduler object.
            --search NAME       Use optuna or a searcher object.
            --trial-cpus N      Give each trial this many CPUs.
            --trial-gpus N      Give each trial this many GPUs, or a fraction of one.
            --max-concurrent N  Run at most this many trials at once.
            --stop CRITERIA     Stop trials by these criteria, as Ray Tune's stop does.
        """
        from notebook_slurm.ui.magics import parse_line, tune_magic

        return tune_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_tune.__doc__))

    @no_var_expand
    @needs_local_scope
    @cell_magic
    def slurm(self, line: str, cell: str, local_ns: dict[str, Any] | None = None) -> Any:
        """Run this cell in a Slurm job, or in the notebook's session, and show its panel.

        The variables that the cell reads are sent with it. A Trainer that is built in
        the cell gets metrics, controls and exact resume.

        Examples:
            %%slurm --gpus 1 --out predictions,score
            %%slurm --gpus 4 --out model --run run
            %%slurm --wait

        Options are those of %slurm_fit, and these:
            --out NAMES  Wait for the job, and assign these variables in the notebook.
            --run NAME   Assign the Run to NAME, and do not wait for --out. Its result()
                         assigns those variables later.
            --wait       Wait for the job, and return the cell's last expression.
        """
        from notebook_slurm.ui.magics import cell_magic, parse_line

        return cell_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm.__doc__), cell, self.shell)

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_session(self, line: str, local_ns: dict[str, Any] | None = None) -> "Run | None":
        """Hold an allocation with the libraries imported, so that runs start in it at once.

        While the session is open, this notebook's runs go to it instead of the queue.

        Usage:
            %slurm_session start [options]    Start a session, and return it.
            %slurm_session status [ID]        Show the session's panel.
            %slurm_session stop [ID]          End the session, and free its nodes.
            %slurm_session use ID             Join one that another notebook started.

        Example:
            session = %slurm_session start --gpus 1 --time 2h

        The options of start are those of %slurm_fit, and these:
            --idle-timeout TIME  End after this long without a run. The default is 15m.
            --preload MODULES    Import these libraries, beside torch and Lightning.
            --wait               Block until the session is ready for runs.
        """
        from notebook_slurm.ui.magics import parse_line, session_magic

        return session_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_session.__doc__))

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_attach(self, line: str, local_ns: dict[str, Any] | None = None) -> "Run | None":
        """Find an earlier run, show its panel, and return it.

        Name the run by its id, its name or its Slurm job id. If you name none, you get
        the newest run. With --wait, the magic blocks until the run has ended.

        Examples:
            run = %slurm_attach resnet-3f2a
            run = %slurm_attach resnet --wait
        """
        from notebook_slurm.ui.magics import attach_magic, parse_line

        return attach_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_attach.__doc__))

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_panel(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        """Show a panel of all your runs, in which you can filter, control and compare them.

        Any words on the line are put into the panel's filter.

        Examples:
            %slurm_panel
            %slurm_panel resnet running
        """
        from notebook_slurm.ui import widgets
        from notebook_slurm.ui.magics import parse_line

        parsed = parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_panel.__doc__)
        if not parsed.answered_help():
            widgets.show_all(" ".join(str(parsed.expand("", word)) for word in parsed.words))

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_config(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        """Set default options for this kernel, or show what is set and where.

        Examples:
            %slurm_config partition=gpu account=lab  # Set two defaults.
            %slurm_config partition=                 # Go back to the settings files' value.
            %slurm_config                            # Show each default and its source.
        """
        from notebook_slurm.ui.magics import config_magic, parse_line

        config_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_config.__doc__))


def _display_run(run: "Run") -> None:
    from notebook_slurm.ui import widgets

    widgets.show(run)


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Add the magics and their tab completion. IPython calls this for `%load_ext notebook_slurm`."""
    shell.register_magics(SlurmMagics)
    shell.events.register("pre_run_cell", current_cell.begin)
    current_cell.begin_late(shell)
    completion.install(shell)
    formatters: Any = shell.display_formatter
    formatters.ipython_display_formatter.for_type_by_name("notebook_slurm.client.run", "Run", _display_run)
