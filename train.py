"""`python train.py OVERRIDES` in a checkout is `splatlab train OVERRIDES` once installed."""

import sys

from splatlab.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
