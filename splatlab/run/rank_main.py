"""The program of a rank that its node's first one starts: see `ranks.py`."""

import os
import signal
import sys
import threading
import time

from splatlab.errors import REQUEUE, SplatlabError, Stopped


def main(accelerator: str, devices: str, nodes: str, share_gpu: str, parent: str) -> int:
    if REQUEUE is not None:  # Slurm may send it to every process; the parent stops the run for it
        signal.signal(REQUEUE, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=[int(parent)], daemon=True).start()

    # These take seconds, in which the parent may die.
    from splatlab.config.schema import Accelerator, RunConfig, TrainerConfig
    from splatlab.run.train import train

    placing = TrainerConfig(
        accelerator=Accelerator[accelerator],
        devices=int(devices),
        num_nodes=int(nodes),
        share_gpu=share_gpu == "1",
    )
    try:
        train(RunConfig(trainer=placing))  # the other settings come from the first rank
    except Stopped as stop:
        return 128 + stop.signal
    except SplatlabError:
        return 1  # the parent has heard why, and prints it
    return 0


def _exit_with(parent: int) -> None:
    """So that not even `kill -9` of the parent leaves an orphan."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
