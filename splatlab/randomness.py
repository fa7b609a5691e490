"""Randomness that depends on (seed, step) alone, so that resuming needs no generator state."""

import hashlib


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    digest = hashlib.blake2b(f"{seed}/{purpose}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
