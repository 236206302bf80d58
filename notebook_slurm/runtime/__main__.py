"""The entry point of every task."""

import signal
import sys

if __name__ == "__main__":
    # Held back until each process has its handlers, and so before any other import.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT})
    from notebook_slurm.runtime.supervisor.main import main

    sys.exit(main(run_path=sys.argv[1], submission=int(sys.argv[2])))
