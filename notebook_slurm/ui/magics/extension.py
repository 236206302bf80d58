"""`%load_ext notebook_slurm`. What a magic needs is imported when it is first used."""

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
        """Train a LightningModule in a Slurm job, and show its panel.

            run = %slurm_fit model
            run = %slurm_fit model dm trainer --gpus 4 --time 8h
            run = %slurm_fit model train_loader val_loader --max-epochs 20 --nodes 2

        Arguments are Python expressions, told apart by type; a dict holds a Trainer's arguments.
        Options are sbatch's, and --name, --profile, --setup, --max-epochs, --max-steps, --ckpt-path,
        --checkpoint-every, --max-requeues, --after, --python, --wrapper, --local, --check, --dry-run and --wait.
        Values may use $name and {expression}.
        """
        from notebook_slurm.ui.magics import fit_magic, parse_line

        parsed = parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_fit.__doc__)
        return fit_magic.run(parsed)

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_tune(self, line: str, local_ns: dict[str, Any] | None = None) -> "Run | None":
        """Run Ray Tune in a Slurm job, on a Ray cluster of its own, and show its panel.

            sweep = %slurm_tune objective space --samples 64 --metric val_loss --mode min -c 32 --trial-cpus 4
            sweep = %slurm_tune Net space dm --max-epochs 20 --metric val_loss --mode min --scheduler asha --gpus 4

        The first argument is a function of a config, a LightningModule class, a Trainable class or a TorchTrainer.
        Options are those of %slurm_fit, and --samples, --metric, --mode, --scheduler (asha, pbt or an object),
        --search (optuna or an object), --trial-cpus, --trial-gpus, --max-concurrent and --stop.
        """
        from notebook_slurm.ui.magics import parse_line, tune_magic

        return tune_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_tune.__doc__))

    @no_var_expand
    @needs_local_scope
    @cell_magic
    def slurm(self, line: str, cell: str, local_ns: dict[str, Any] | None = None) -> Any:
        """Run this cell in a job or in the session, with the variables that it reads, and show its panel.

            %%slurm --gpus 1 --out predictions,score      # waits, and assigns them here
            %%slurm --gpus 4 --out model --run run        # returns at once; run.result() assigns them
            %%slurm --wait                                # the cell's value is its last expression

        A Trainer that is built in the cell gets metrics, controls and exact resume.
        Options are those of %slurm_fit, and --out and --run.
        """
        from notebook_slurm.ui.magics import cell_magic, parse_line

        return cell_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm.__doc__), cell, self.shell)

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_session(self, line: str, local_ns: dict[str, Any] | None = None) -> "Run | None":
        """Hold an allocation with the libraries imported. This notebook's later runs start in it at once.

            session = %slurm_session start --gpus 1 --time 2h
            %slurm_session status
            %slurm_session stop
            %slurm_session use session-3f2a               # one that another notebook started

        Options are those of %slurm_fit, and --idle-timeout (15m) and --preload. --wait blocks until it is warm.
        """
        from notebook_slurm.ui.magics import parse_line, session_magic

        return session_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_session.__doc__))

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_attach(self, line: str, local_ns: dict[str, Any] | None = None) -> "Run | None":
        """Bring back a run and its panel, by id, name or Slurm job id. With none, the newest run.

        run = %slurm_attach resnet-3f2a
        run = %slurm_attach resnet --wait
        """
        from notebook_slurm.ui.magics import attach_magic, parse_line

        return attach_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_attach.__doc__))

    @no_var_expand
    @needs_local_scope
    @line_magic
    def slurm_panel(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        """Show all your runs, to filter, choose, control and compare.

        %slurm_panel
        %slurm_panel resnet running                # with these words in the filter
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

        %slurm_config partition=gpu account=lab
        %slurm_config partition=                   # back to what the settings files say
        %slurm_config
        """
        from notebook_slurm.ui.magics import config_magic, parse_line

        config_magic.run(parse_line.Line(self.shell, line, local_ns, SlurmMagics.slurm_config.__doc__))


def _display_run(run: "Run") -> None:
    from notebook_slurm.ui import widgets

    widgets.show(run)


def load_ipython_extension(shell: InteractiveShell) -> None:
    shell.register_magics(SlurmMagics)
    shell.events.register("pre_run_cell", current_cell.begin)
    current_cell.begin_late(shell)
    completion.install(shell)
    formatters: Any = shell.display_formatter
    formatters.ipython_display_formatter.for_type_by_name("notebook_slurm.client.run", "Run", _display_run)
