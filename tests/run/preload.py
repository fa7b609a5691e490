"""What each process of `runs.start` would do first. Their fork server does it once."""

import gc

import pytest  # noqa: F401
import wandb  # noqa: F401
from PIL import Image

from splatlab.run import provenance
from tests.run.runs import EVENTFUL, QUICK, composed

composed([*QUICK, *EVENTFUL])
provenance._software()
Image.init()
gc.freeze()
gc.set_threshold(50_000)
