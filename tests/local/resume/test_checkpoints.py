"""A run's checkpoints are ordinary Lightning checkpoints."""

import shutil
import sys

from tests.support.cluster import sh
from tests.support.system import CHECKOUT
from tests.training import Interrupt, Net, loaders, submit_fit


def test_a_checkpoint_loads_where_this_package_is_not_installed():
    run = submit_fit(lambda: (Net(), loaders(), {"max_epochs": 1}), Interrupt(("train", 0, 3), pauses=True)).wait()
    interrupted = shutil.copy(run.checkpoints[-1], "interrupted.ckpt")
    run.resume()
    code = (
        f"import sys; sys.path.insert(0, {str(CHECKOUT)!r}); sys.modules['notebook_slurm'] = None\n"
        "from tests.training import Net\n"
        "print([int(Net.load_from_checkpoint(path).layers[1].num_batches_tracked) for path in sys.argv[1:]])"
    )
    assert sh(sys.executable, "-c", code, interrupted, *run.wait().checkpoints) == "[4, 12]"
