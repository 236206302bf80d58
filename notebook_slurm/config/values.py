"""Parses option values as people type them.

A parser that refuses a value raises ValueError with a phrase that completes the sentence "The option takes ...".
"""

import math
import re
import shlex
import signal
from datetime import datetime, timedelta

_NUMBER = r"\d+(?:\.\d+)?"
_SECONDS_IN = {
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
}
_MEGABYTES_IN = {"k": 1 / 1024, "": 1, "m": 1, "g": 1024, "t": 1024**2}
# TERM and USR2 make the job save; the kernel delivers the others to no handler.
_UNSENDABLE = (signal.SIGTERM, signal.SIGUSR2, signal.SIGKILL, signal.SIGSTOP)


def seconds(value: object) -> float:
    """Return the seconds in a time such as `1h30m`, or in one of sbatch's formats, where a bare number is minutes."""
    if isinstance(value, timedelta) and value >= timedelta(0):
        return value.total_seconds()
    typed = str(value).strip().lower()
    if typed in ("unlimited", "infinite", "never", "off", "false"):
        return 0
    if re.fullmatch(_NUMBER, typed):
        return float(typed) * 60
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", typed):
        parts = [int(part) for part in match[2].split(":")]
        units = (60, 1) if match[1] is None and len(parts) == 2 else (3600, 60, 1)
        return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", typed):
        terms = re.findall(rf"({_NUMBER})\s*([a-z]+)", typed)
        if all(unit in _SECONDS_IN for _, unit in terms):
            return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in terms)
    raise ValueError("a time such as 90 (minutes), 1:30:00, 2-00:00:00 or 1h30m")


def age(typed: str) -> float:
    """Return an age in seconds. It needs its unit, since whoever types 30 hardly means sbatch's minutes."""
    expected = "an age with its unit, such as 30d or 12h"
    if not re.search(r"\d\s*[a-z]", typed.lower()):
        raise ValueError(expected)
    try:
        return seconds(typed)
    except ValueError:
        raise ValueError(expected) from None


def duration(value: object) -> str:
    """Return a time in sbatch's format, `[days-]hours:minutes:seconds`, rounded up to a second."""
    minutes, second = divmod(math.ceil(round(seconds(value), 6)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    clock = f"{hour:02}:{minute:02}:{second:02}"
    return f"{days}-{clock}" if days else clock


def megabytes(value: object) -> int:
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b)?)?", str(value).strip().lower())
    if not match:
        raise ValueError("a size such as 500M, 32G or 1.5T")
    return math.ceil(float(match[1]) * _MEGABYTES_IN[match[2] or ""])


def memory(value: object) -> str:
    """Return a size as sbatch takes it, in whole gigabytes or megabytes."""
    count = megabytes(value)
    return f"{count // 1024}G" if count % 1024 == 0 else f"{count}M"


def gpus(value: object) -> str:
    if not re.fullmatch(r"(?:[\w.-]+:)?\d+", typed := str(value).strip()):
        raise ValueError("a count such as 2, or a type and a count such as a100:2")
    return typed


def whole_number(value: object, least: int = 0) -> int:
    if not re.fullmatch(r"-?\d+(_\d+)*", typed := str(value).strip()) or int(typed) < least:
        raise ValueError(f"a whole number, {least} or more")
    return int(typed)


def count(value: object) -> int:
    return whole_number(value, least=1)


def limit(value: object) -> int:
    """Parse one of Lightning's limits, such as `max_steps`, for which -1 means no limit."""
    return whole_number(value, least=-1)


def share(value: object) -> float:
    """Parse a trial's number of CPUs or GPUs. Ray allows a fraction only below one."""
    typed = str(value).strip()
    if not re.fullmatch(r"\d*\.?\d+", typed) or (float(typed) > 1 and float(typed) % 1):
        raise ValueError("a whole number, or a fraction of one such as 0.25")
    return float(typed)


def switch(value: object) -> bool:
    typed = str(value).strip().lower()
    if typed not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return typed in ("true", "yes", "on", "1")


def text(value: object) -> str:
    """Return one line of text. A line break is refused, since it would start another line of the job script."""
    if isinstance(value, datetime):  # for begin and deadline, which sbatch takes in local time
        value = value.astimezone().strftime("%Y-%m-%dT%H:%M:%S")
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if isinstance(value, bool | dict) or not str(value).strip() or not str(value).isprintable():
        raise ValueError("one line of text")
    return str(value)


def switch_or_text(value: object) -> bool | str:
    return switch(value) if str(value).lower() in ("true", "false") else text(value)


def command(value: object) -> str:
    """Parse one command, whose words are quoted as in a shell. No shell runs it, so operators are refused."""
    try:
        words = [text(word) for word in (value if isinstance(value, list | tuple) else shlex.split(text(value)))]
    except ValueError:
        words = []
    if not words or {";", "&&", "||", "|", "&", ">", "<"} & set(words):
        raise ValueError("one command, such as 'apptainer exec --nv image.sif' (shell code goes in setup)")
    return shlex.join(words)


def words(value: object) -> str:
    """Parse extra options for sbatch or srun, which are quoted as in a shell."""
    expected = "options for Slurm, such as '--image=pytorch:24'"
    try:
        typed = command(value)
    except ValueError:
        raise ValueError(expected) from None
    if not typed.lstrip("'").startswith("-"):
        raise ValueError(expected)
    return typed


def single_name(value: object) -> str:
    """Parse one name. Slurm would take a list, or "all", to mean several."""
    if not re.fullmatch(r"[\w.-]+", typed := str(value).strip()) or typed == "all" or isinstance(value, bool):
        raise ValueError("one name")
    return typed


def shell_lines(value: object) -> list[str]:
    lines = value.splitlines() if isinstance(value, str) else value
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise ValueError("a shell command or a list of them")
    return list(lines)


def several(value: object) -> list[object]:
    """Return a list of runs, or of their ids or names, from one of them, a list, or text with commas."""
    if isinstance(value, str):
        return [each.strip() for each in text(value).split(",") if each.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def module_names(value: object) -> list[str]:
    names = [] if value in ([], ()) else re.split(r"[,\s]+", text(value).strip())
    if not all(re.fullmatch(r"\w+(\.\w+)*", name) for name in names):
        raise ValueError("names of modules, such as torchvision,transformers")
    return names


def signal_name(value: object) -> str:
    """Return the name, without SIG, of a signal that may be sent to the user's own handler."""
    typed = str(int(value) if isinstance(value, int) else value).strip().upper().removeprefix("SIG")
    try:
        number = signal.Signals(int(typed)) if typed.isdigit() else signal.Signals[f"SIG{typed}"]
    except (KeyError, ValueError):
        raise ValueError("a signal such as USR1, SIGHUP or 10") from None
    if number in _UNSENDABLE:
        raise ValueError("a signal other than TERM and USR2, which make the job save, and KILL and STOP")
    return number.name.removeprefix("SIG")
