"""Jobs under submitit, which requeues one when it gets the signal `REQUEUE`."""

import os
import signal
import subprocess
import sys
from typing import Any

from splatlab.errors import REQUEUE


def is_under_submitit() -> bool:
    has_handler = REQUEUE is not None and callable(signal.getsignal(REQUEUE))
    return has_handler and "SUBMITIT_EXECUTOR" in os.environ


def allow_requeue_by_slurm() -> None:
    """Slurm itself requeues a job that it pre-empts. submitit's `scontrol requeue` then fails, and
    submitit would store that error as the result of a job that is still to finish.
    """
    if REQUEUE is None or not is_under_submitit():
        return
    requeue: Any = signal.getsignal(REQUEUE)

    def requeue_or_exit(*arguments: Any) -> None:
        try:
            requeue(*arguments)
        except subprocess.CalledProcessError as error:
            sys.exit(error.returncode)

    signal.signal(REQUEUE, requeue_or_exit)
