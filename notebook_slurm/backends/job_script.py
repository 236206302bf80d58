"""Writes the shell script that a job runs, on Slurm or on this machine."""

import shlex

from notebook_slurm.backends import awaited, setup_lines
from notebook_slurm.backends.slurm_tools import job_logs
from notebook_slurm.config import values, wrapper
from notebook_slurm.config.layout import Layout, plan, sbatch_options
from notebook_slurm.config.options import Options
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.private import submitit
from notebook_slurm.store.files.lines import is_empty
from notebook_slurm.store.folder import RunFolder, Spec

ENTRY_POINT = "notebook_slurm.runtime"
RESCUE = "notebook_slurm.runtime.rescue"
LOCAL_JOB = "notebook_slurm.runtime.local_job"
_WARNING_SECONDS = 90
_PYTHON_FLAGS = "-P -u -m"


def task_prefix(spec: Spec, options: Options) -> list[str]:
    """Return the words that go before a task's Python."""
    # Until Python has its handlers, these signals would kill the task.
    code = f"trap '' USR1 USR2; exec -- {wrapper.as_shell_code(options, spec.withheld)}"
    return ["bash", "-c", f'{code.rstrip()} "$@"', "task"]


def _must_wait(folder: RunFolder, options: Options) -> bool:
    return "after" in options and is_empty(folder.events) and awaited.first_unfinished(options["after"]) is not None


def _may_be_in_a_container(options: Options) -> bool:
    return "wrapper" in options or any("container" in word for word in shlex.split(options.get("srun_args", "")))


def _asked_for(spec: Spec, options: Options) -> Layout:
    """Return the layout to ask Slurm for. A session asks for a fit's, and its one task on each node gets it all."""
    return plan(options, Kind.FIT if spec.traits.hosts_runs else spec.kind)


def _srun(spec: Spec, options: Options) -> str:
    layout = plan(options, spec.kind)
    words = ["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--input=none"]
    words += [f"--ntasks={layout.tasks}", f"--ntasks-per-node={layout.tasks_per_node}"]
    if "cpus_per_task" in options:
        tasks_asked_for = _asked_for(spec, options).tasks
        words.append(f"--cpus-per-task={options['cpus_per_task'] * tasks_asked_for // layout.tasks}")
    return shlex.join(words + shlex.split(options.get("srun_args", "")))


def _sbatch_options(folder: RunFolder, spec: Spec, options: Options, number: int) -> Options:
    if "\\" in str(folder.path) or not str(folder.path).isprintable():
        raise UsageError(f"Slurm cannot write to {str(folder.path.parent)!r}: set root to a plainer path.")
    layout = _asked_for(spec, options)
    told = {"job_name": folder.id.partition("%")[0].rstrip("-")} | sbatch_options(options, layout)
    if spec.traits.chooses_its_gpus:
        told.pop("gpu_bind", None)
    output = folder.job_log(number).relative_to(folder.path.parent)
    told |= {"output": f"{str(folder.path.parent).replace('%', '%%')}/{output}", "export": "ALL"}
    if _must_wait(folder, options):
        told["hold"] = True
    return told


def text(folder: RunFolder, spec: Spec, options: Options, number: int, array: str = "") -> str:
    """Return the script of the run's job with this number. For an array, `folder` is a pattern of its runs' names."""
    limit = int(values.seconds(options.get("time", 0)))
    warning = min(_WARNING_SECONDS, limit // 4) if limit else _WARNING_SECONDS
    setup_chooses_python = (
        bool(options.get("setup")) and "python" not in options and not _may_be_in_a_container(options)
    )
    python = setup_lines.CHOSEN_PYTHON if setup_chooses_python else shlex.quote(options.get("python", spec.python))
    # What runs outside the tasks runs outside their container too, where their Python may not exist.
    outer_python = shlex.quote(spec.python) if _may_be_in_a_container(options) else python
    arguments = shlex.join([str(folder.path), str(number)])
    task = f"{shlex.join(task_prefix(spec, options))} {python} {_PYTHON_FLAGS} {ENTRY_POINT} {arguments}"
    # An empty job log then means that the node could not write to the folder.
    setup = [f'echo "{job_logs.JOB_STARTS} $HOSTNAME"']
    setup += setup_lines.shell_code(
        options.get("setup", []), options.get("chdir"), spec.python if setup_chooses_python else None
    )
    if options.get("local"):
        controller = f"{outer_python} {_PYTHON_FLAGS} {LOCAL_JOB} {plan(options, spec.kind).tasks} {limit} {warning}"
        return "\n".join(["#!/bin/bash", *setup, f"exec {controller} {task}", ""])

    told = _sbatch_options(folder, spec, options, number) | ({"array": array} if array else {})
    # srun kills every task when a node restarts under it, and Slurm need not requeue the job for that.
    command = f"{_srun(spec, options)} {task} ||\n{outer_python} {_PYTHON_FLAGS} {RESCUE} {arguments}"
    return submitit.sbatch_script(command, told, shlex.split(options.get("sbatch_args", "")), setup, warning)
