"""Lists every option with the parser of its value, and combines layers of options."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from notebook_slurm.config import values
from notebook_slurm.errors import UsageError, did_you_mean

Options = dict[str, Any]
Parser = Callable[[object], object]
Value = TypeVar("Value")


def _each(names: str, parser: Parser) -> dict[str, Parser]:
    return dict.fromkeys(names.split(), parser)


SBATCH: dict[str, Parser] = {
    **_each("time time_min", values.duration),
    **_each("mem mem_per_cpu mem_per_gpu tmp", values.memory),
    **_each("gpus gpus_per_node gpus_per_task", values.gpus),
    **_each(
        """nodes ntasks ntasks_per_node cpus_per_task cpus_per_gpu mincpus ntasks_per_core ntasks_per_socket
        sockets_per_node cores_per_socket threads_per_core core_spec thread_spec""",
        values.count,
    ),
    **_each(
        "contiguous hold no_requeue overcommit oversubscribe reboot requeue spread_job use_min_nodes",
        values.switch,
    ),
    "clusters": values.single_name,
    **_each("exclusive nice no_kill propagate", values.switch_or_text),
    **_each(
        """account acctg_freq batch bb bbf begin chdir cluster_constraint comment constraint container
        cpu_freq deadline delay_boot dependency distribution exclude extra extra_node_info gpu_bind gpu_freq
        gres gres_flags hint job_name kill_on_invalid_dep licenses mail_type mail_user mcs_label mem_bind
        network nodefile nodelist partition prefer priority qos reservation segment switches wait_all_nodes
        wckey""",
        values.text,
    ),
}
# These options are notebook-slurm's own.
OWN_OPTIONS: dict[str, Parser] = {
    **_each("name profile root ckpt_path python", values.text),
    **_each("local check dry_run lift_requeue_hold session", values.switch),
    **_each("max_epochs max_steps", values.limit),
    **_each("checkpoint_every save_grace ray_timeout idle_timeout", values.duration),
    "setup": values.shell_lines,
    "wrapper": values.command,
    **_each("sbatch_args srun_args", values.words),
    "interface": values.single_name,
    "after": values.several,
    "preload": values.module_names,
    "max_requeues": values.whole_number,
    "save_signal": values.signal_name,
}
PARSERS = SBATCH | OWN_OPTIONS
DEFAULTS: Options = {
    "root": "slurm_runs",
    "checkpoint_every": "00:15:00",
    "max_requeues": 10,
    "save_grace": "00:00:20",
    "ray_timeout": "00:05:00",
    "idle_timeout": "00:15:00",
    "lift_requeue_hold": True,
}
SHORT = dict(
    pair.split("=")
    for pair in """A=account a=array B=extra_node_info b=begin C=constraint c=cpus_per_task D=chdir
    d=dependency e=error F=nodefile G=gpus H=hold i=input J=job_name k=no_kill L=licenses M=clusters
    m=distribution N=nodes n=ntasks O=overcommit o=output p=partition q=qos S=core_spec s=oversubscribe
    t=time W=wait w=nodelist x=exclude""".split()  # noqa: SIM905
)
# These options of sbatch cannot be set. Each comes with what to do instead.
REFUSED = {
    **dict.fromkeys(("output", "error", "open_mode"), "logs go to the run's folder; read them with run.logs()"),
    **dict.fromkeys(
        ("export", "export_file", "get_user_env"), "the job gets this process's environment; set os.environ"
    ),
    **dict.fromkeys(("wrap", "input", "parsable"), "the job script is written for you; add lines with setup"),
    **dict.fromkeys(
        ("gpus_per_socket", "ntasks_per_gpu", "tres_per_task"), "ask with gpus and ntasks-per-node instead"
    ),
    "signal": "the job needs it for the time limit; name a handler's signal with save-signal",
    "array": "ns.map makes an array",
    "test_only": "use dry-run",
}
_GPU_OPTIONS = ("gpus", "gpus_per_node", "gpus_per_task")
# The job script depends on these, so they must be given as options and not in sbatch_args or srun_args.
_NOT_IN_EXTRA_ARGS = {"nodes", "ntasks", "ntasks_per_node", *_GPU_OPTIONS, "clusters", "chdir"}
MEMORY = ("mem", "mem_per_cpu", "mem_per_gpu")
# Each group holds ways to say one thing. A later layer that uses any of them replaces them all.
_ALTERNATIVES = (
    MEMORY,
    ("ntasks", "ntasks_per_node"),
    ("cpus_per_task", "cpus_per_gpu"),
    _GPU_OPTIONS,
    ("requeue", "no_requeue"),
)


def flag(name: str) -> str:
    """Return an option's name as it is typed on a command line."""
    return "--" + name.replace("_", "-")


def _hint_for_unknown(name: str, spell: Callable[[str], str], also: Iterable[str]) -> str:
    for_plugins = (
        f" An option of one of your site's plugins goes in {spell('sbatch_args')} or {spell('srun_args')}:"
        f" {spell('sbatch_args')}='{flag(name)}=VALUE'."
    )
    if name.startswith(("container", "image")):  # as those of Pyxis and Shifter do
        return f"{for_plugins} A command that starts a container goes in {spell('wrapper')}."
    nearest = did_you_mean(spell(name), map(spell, [*PARSERS, *also]))
    return nearest or f" Options are sbatch's, in full, and {', '.join(map(spell, OWN_OPTIONS))}.{for_plugins}"


def _check_extra_args(option: str, words: str, spell: Callable[[str], str]) -> None:
    """Refuse extra words for Slurm that would change, behind our back, what the job is or where it writes."""
    for word in shlex.split(words):
        name = word[2:].partition("=")[0].replace("-", "_") if word.startswith("--") else SHORT.get(word[1:2], "")
        if word.startswith("-") and name in REFUSED:
            raise UsageError(f"{word} cannot go in {spell(option)}: {REFUSED[name]}.")
        if word.startswith("-") and name in _NOT_IN_EXTRA_ARGS:
            raise UsageError(f"{word} cannot go in {spell(option)}; give it as the option {spell(name)}.")


def known(name: str, where: str = "", spell: Callable[[str], str] = str, also: Iterable[str] = ()) -> str:
    """Return the option's name with underscores, or raise UsageError if there is no such option.

    For the message, `where` says where it was set, `spell` writes a name as it is typed there, and `also` holds more
    names that may have been meant.
    """
    name = name.removeprefix("--").replace("-", "_")
    if name in REFUSED:
        raise UsageError(f"{spell(name)}{where} cannot be set: {REFUSED[name]}.")
    if name not in PARSERS:
        raise UsageError(f"Unknown option {spell(name)}{where}.{_hint_for_unknown(name, spell, also)}")
    return name


def parse(given: Mapping[str, object], where: str = "", spell: Callable[[str], str] = str) -> Options:
    """Check the options, and return them in their standard spelling.

    A value of None is kept, since it unsets the option in earlier layers. `where` and `spell` are as for `known`.
    """
    options: Options = {}
    for typed, value in given.items():
        name = known(typed, where, spell)
        try:
            options[name] = None if value is None else PARSERS[name](value)
        except ValueError as error:
            raise UsageError(f"{spell(name)}{where} takes {error}, not {value!r}.") from None
        except OverflowError:
            raise UsageError(f"{spell(name)}{where} is too large.") from None
    for name in options.keys() & {"sbatch_args", "srun_args"}:
        _check_extra_args(name, options[name] or "", spell)
    for alternatives in _ALTERNATIVES:
        used = [spell(name) for name in alternatives if options.get(name) is not None]
        if len(used) > 1 and "ntasks" not in alternatives:
            raise UsageError(f"{' and '.join(used)}{where} say the same thing in two ways; keep one.")
    return options


def split_gres(gres: str) -> tuple[str | None, str | None]:
    """Split a `gres` such as `gpu:a100:2,nvme:1` into the GPUs per node, `a100:2`, and the rest, `nvme:1`."""
    gpus, others = None, []
    for item in filter(None, gres.split(",")):
        kind, *details = item.split(":")
        if kind == "gpu":
            gpus = ":".join(details if details and details[-1].isdecimal() else [*details, "1"])
        else:
            others.append(item)
    return gpus, ",".join(others) or None


def asks_for_gpus(options: Options) -> bool:
    by_gres = split_gres(options.get("gres") or "")[0]
    return by_gres is not None or any(name in options for name in _GPU_OPTIONS)


def combine(*layers: Options) -> Options:
    """Merge layers of options, of which later ones win, and leave out those that end up as None."""
    combined: Options = {}
    for layer in layers:
        replaced = {name for alternatives in _ALTERNATIVES if layer.keys() & alternatives for name in alternatives}
        if asks_for_gpus(layer):
            replaced.update(_GPU_OPTIONS)
            combined["gres"] = split_gres(combined.get("gres") or "")[1]
        combined = {name: value for name, value in combined.items() if name not in replaced} | layer
    return {name: value for name, value in combined.items() if value is not None}


def checked(name: str, value: object, parser: Callable[[object], Value]) -> Value | None:
    """Parse an argument that is not an option, and raise UsageError if it is wrong. None stays None."""
    try:
        return None if value is None else parser(value)
    except ValueError as error:
        raise UsageError(f"{name} takes {error}, not {value!r}.") from None


def signal_name(value: object) -> str:
    """Return the name, without SIG, of a signal that the user may send, or raise UsageError."""
    try:
        return values.signal_name(value)
    except ValueError as error:
        raise UsageError(f"Name {error}, not {value!r}.") from None
