"""Tab completion, in a real kernel."""

from pathlib import Path

import notebook_slurm as ns

CELL_MAGIC = '''
def slurm(line, cell):
    """%%slurm --out predictions"""
if not get_ipython().find_magic("slurm", "cell"):
    get_ipython().register_magic_function(slurm, "cell")
'''


def test_flags_partitions_profiles_and_run_ids_complete(cluster, kernel):
    def completed(cell):
        reply = kernel.client.complete(cell, reply=True, timeout=60)["content"]
        return [cell[: reply["cursor_start"]] + match for match in reply["matches"]]

    Path("train.py").touch()
    run = ns.script("train.py", hold=True)
    Path("notebook_slurm.toml").write_text("[profiles.big]\nnodes = 2")
    kernel.run("%load_ext notebook_slurm\nfrom notebook_slurm.ui.magics import completion; import sys")
    kernel.run("completion.install(get_ipython()); my_model = 1" + CELL_MAGIC)
    assert kernel.value("sys.modules.keys() & {'torch', 'numpy', 'submitit', 'notebook_slurm.config'}") == set()
    for typed, rest in {
        "run = %slurm_fit model --max-e": ["pochs"],
        "%slurm_fit model --wai": ["t", "t-all-nodes"],
        "x = 1\n%slurm_tune f space --trial-": ["cpus", "gpus"],
        "%%slurm --gpus-per-n": ["ode"],
        "%%slurm -p de": ["bug"],
        "%slurm_fit model --partition=ma": ["in"],
        "%slurm_fit model -p main,de": ["bug"],
        "%slurm_fit model --profile ": ["big"],
        "%slurm_fit --local my_mo": ["del"],
        "%slurm_config parti": ["tion="],
        "%slurm_config partition=de": ["bug"],
        "%slurm_attach ": [run.id],
        "run = %slurm_attach train-": [run.id[6:]],
        "%slurm_attach x --": ["help", "wait"],
    }.items():
        assert completed(typed) == [typed + each for each in rest], typed
