"""`%slurm_config` sets and shows this kernel's default options."""

from notebook_slurm.config import options, settings
from notebook_slurm.errors import UsageError
from notebook_slurm.ui.magics.parse_line import Line


def _show() -> None:
    layers = settings.layers()
    resolved = options.combine(*(layer for _, layer in layers))
    sources = {name: where for where, layer in layers for name in layer}
    rows = [(f"{name} = {value}", sources[name]) for name, value in sorted(resolved.items())]
    width = max(len(setting) for setting, _ in rows)
    print("\n".join(f"{setting:<{width}}  ({where})" for setting, where in rows))
    print("Settings files, later wins:", ", ".join(map(str, settings.files())))


def run(line: Line) -> None:
    if line.answered_help():
        return
    if not line.words:
        _show()
        return
    if "=" in line.words or any(word.startswith("=") for word in line.words):
        raise UsageError("Write NAME=VALUE, with no spaces: %slurm_config partition=gpu account=lab")
    words = [word.rstrip(",") for word in line.words]
    unset = [options.known(word[:-1]) for word in words if word.endswith("=") and word.count("=") == 1]
    assigned = ("--" + word if "=" in word and word[0].isalpha() else word for word in words if word[-1:] != "=")
    stray, given, _ = line.parse(list(assigned))
    if stray:
        raise UsageError(f"Write {stray[0]}=VALUE, with no spaces: %slurm_config partition=gpu account=lab")
    before = dict(settings.kernel_defaults)
    after = options.combine(before, given, dict.fromkeys(set(unset) & before.keys()))
    settings.kernel_defaults = after
    try:
        settings.layers()  # this raises for a profile that no file defines
    except UsageError:
        settings.kernel_defaults = before
        raise
