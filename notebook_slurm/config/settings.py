"""Reads default options and profiles from settings files, the environment and `%slurm_config`."""

import functools
import itertools
import os
import re
import stat
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from notebook_slurm.config import options, values
from notebook_slurm.config.options import Options
from notebook_slurm.errors import UsageError, did_you_mean, warn
from notebook_slurm.store import index

FILE_NAME = "notebook_slurm.toml"
PREFIX = "NOTEBOOK_SLURM_"

# What a file that someone else can write may set. The other options run code, or choose where data goes.
_HARMLESS = (options.SBATCH.keys() - {"container", "chdir", "bb", "bbf", "mail_user", "nodefile"}) | {
    *("name", "profile", "max_epochs", "max_steps", "checkpoint_every", "max_requeues", "save_grace", "save_signal"),
    *("ray_timeout", "idle_timeout", "lift_requeue_hold", "interface"),
}
_FIXED_AT_SUBMISSION = {"name", "root", "dry_run", "check", "ckpt_path", "chdir", "after"}

Layer = tuple[str, Options]  # where some options were set, and those options
kernel_defaults: Options = {}
_inherited: ContextVar[tuple[Layer, ...]] = ContextVar("inherited", default=())


def _system_and_user_files() -> list[Path]:
    return [folder / FILE_NAME for folder in (Path("/etc"), Path(sys.prefix, "etc"), platformdirs.user_config_path())]


def files() -> list[Path]:
    """Return the paths at which a settings file may lie. Later ones win."""
    notebook = Path(index.notebook())  # unlike the working directory, this stays the same after a %cd
    beside = notebook.parent if notebook.is_absolute() and notebook.is_file() else Path.cwd()
    return list(dict.fromkeys([*_system_and_user_files(), beside / FILE_NAME]))


def _parse(path: Path) -> tuple[Options, dict[str, Options]]:
    try:
        table = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}, {}
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise UsageError(f'{path} is not valid TOML: {error}, in {line!r}. A line looks like: time = "8h"') from None
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{path} cannot be read as UTF-8 text: {error}.") from None
    profiles = table.pop("profiles", {})
    misplaced = [name for name, value in table.items() if isinstance(value, dict)]
    if not isinstance(profiles, dict) or not all(isinstance(each, dict) for each in profiles.values()):
        misplaced.append("profiles")
    if misplaced:
        raise UsageError(
            f"Unknown table [{misplaced[0]}] in {path}. Defaults go at the top, profiles in [profiles.NAME]."
        )
    return options.parse(table, f" in {path}"), {
        name: options.parse(profile, f" in [profiles.{name}] of {path}") for name, profile in profiles.items()
    }


def _is_trusted(path: Path) -> bool:
    """Return whether the file may set any option. In a shared folder, anyone may have put one by a notebook."""
    if path in _system_and_user_files():
        return True
    owners, mode = {path.lstat().st_uid, path.stat().st_uid}, path.stat().st_mode
    return owners <= {os.getuid(), 0} and not mode & stat.S_IWOTH


@functools.cache
def _warn_once_of_ignored(path: Path, names: tuple[str, ...]) -> None:
    warn(
        f"{path} can be changed by another user, so these of its settings are ignored: {', '.join(names)}."
        f" If you trust them, copy them to {_system_and_user_files()[-1]}."
    )


def _read(path: Path) -> tuple[Options, dict[str, Options]]:
    """Return the file's defaults and its profiles."""
    defaults, profiles = _parse(path)
    every_layer = [defaults, *profiles.values()]
    risky = sorted({name for layer in every_layer for name in layer} - _HARMLESS)
    if risky and not _is_trusted(path):
        _warn_once_of_ignored(path, tuple(risky))
        for layer, name in itertools.product(every_layer, risky):
            layer.pop(name, None)
    return defaults, profiles


def profile_names() -> list[str]:
    return [name for path in files() for name in _read(path)[1]]


def _cluster_from_environment() -> Options:
    """Return the cluster that Slurm's variables name. Some sites make their users set them."""
    name = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")
    try:
        return {"clusters": values.single_name(name)}
    except ValueError:  # it is not set, or holds a list or "all", which is meant for squeue
        return {}


def layers(*calls: Layer) -> list[Layer]:
    """Return every layer of options, weakest first. A profile stands just below the layer that chose it."""
    found: list[Layer] = [("built in", options.DEFAULTS), ("Slurm's variables", _cluster_from_environment())]
    profiles: dict[str, list[Layer]] = {}
    for path in files():
        defaults, defined = _read(path)
        found.append((str(path), defaults))
        for name, profile in defined.items():
            profiles.setdefault(name, []).append((f"profile {name} in {path}", profile))
    variables = {
        name.removeprefix(PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(PREFIX) and value
    }
    found.append(("environment", options.parse(variables, spell=lambda name: PREFIX + name.upper())))
    found += [("%slurm_config", dict(kernel_defaults)), *_inherited.get(), *calls]

    chooser = max((place for place, (_, layer) in enumerate(found) if "profile" in layer), default=None)
    if chooser is not None and (chosen := found[chooser][1]["profile"]) is not None:
        if chosen not in profiles:
            hint = did_you_mean(chosen, profiles) or f" Define [profiles.{chosen}] in {files()[-1]}."
            raise UsageError(f"Unknown profile {chosen}.{hint}")
        found[chooser:chooser] = profiles[chosen]
    return found


@contextmanager
def inheriting(source: str, inherited: Options) -> Iterator[None]:
    """Within the block, rank these options above the settings and below the call.

    This is how a run gets the options of its session, and a fork those of its parent.
    """
    token = _inherited.set((*_inherited.get(), (source, inherited)))
    try:
        yield
    finally:
        _inherited.reset(token)


def resolve(call: Options) -> Options:
    """Return the call's options, combined with the defaults from every other layer."""
    return options.combine(*(layer for _, layer in layers(("the call", call))))


def with_changes(current: Options, changes: Options) -> Options:
    """Return a run's options after `requeue` or `resume`. Of the settings, only a profile named now applies."""
    if fixed := sorted(changes.keys() & _FIXED_AT_SUBMISSION):
        raise UsageError(f"{fixed[0]} cannot be changed once a run is submitted.")
    found = layers(("the call", changes)) if changes.get("profile") else []
    profile = [layer for where, layer in found if where.startswith("profile ")]
    return options.combine(options.DEFAULTS, options.combine(current, *profile, changes))


def expanded(name: str, path: str) -> str:
    """Return the path with `~` and environment variables filled in. `name` is its option, for the message."""
    if "$" in (filled := os.path.expandvars(path)):
        raise UsageError(f"{name} is {path}, but that variable is not set here.")
    return os.path.expanduser(filled)


def root(resolved: Options) -> Path:
    """Return the folder that holds the runs' folders."""
    return Path(expanded("root", str(resolved.get("root", options.DEFAULTS["root"])))).resolve()


def default_root() -> Path:
    """Return the root that the settings name, or the built-in one if theirs holds a variable that is not set."""
    resolved = resolve({})
    return root({} if "$" in os.path.expandvars(resolved.get("root", "")) else resolved)
