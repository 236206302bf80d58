"""`ns.script`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from notebook_slurm.client.submit import common
from notebook_slurm.client.submit.checks import gpu_requests
from notebook_slurm.client.submit.run_folder import building
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.payload import code_copy


def submit_script(file: Path, argv: Sequence[object], given: Mapping[str, object]) -> Tracker | None:
    try:
        source = file.read_bytes()
        compile(source, file, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"Cannot read the script {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{file} is not a Python script that can run: {error}.") from None
    text, placement = source.decode(errors="replace"), common.place_plainly(Kind.SCRIPT, given)
    folder, spec, options = common.plan(
        Kind.SCRIPT, file.stem, gpu_requests.with_a_task_per_gpu(text, placement.options)
    )
    if common.print_if_dry_run(folder, spec, options):
        return None
    spec.argv = [str(file), *map(str, argv)]
    spec.import_paths = []
    with building(folder):
        folder.script.write_bytes(source)
        spec.origins, spec.saves = code_copy.take(folder.code, text, file.resolve().parent), common.LOOP_CALL in text
        return common.queue(folder, spec, options, placement.session)
