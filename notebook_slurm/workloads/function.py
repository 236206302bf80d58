"""`ns.submit`: call a function on every rank, and keep what rank 0 returns."""

from notebook_slurm.runtime.displaying import show_figures
from notebook_slurm.runtime.link import Link
from notebook_slurm.shipping import results
from notebook_slurm.workloads.unpack import unpack


def run(link: Link) -> None:
    loaded = unpack(link.folder)
    value = loaded.work["function"](*loaded.work["args"])
    show_figures()
    if link.rank == 0:
        path = link.folder.result(link.attempt.number)
        results.dump(value, path, loaded.definitions)
        link.remember("result", path.name)
