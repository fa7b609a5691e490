"""`python train.py OVERRIDES` in a checkout is `splatlab train OVERRIDES` once installed."""

# Hydra's shell completion serves only scripts that mention @hydra.main, as this line does.

import sys

from splatlab.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
