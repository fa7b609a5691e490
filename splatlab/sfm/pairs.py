"""Which photos to match, where matching all with all would take too long.

Photos that look alike are found by VLAD over their own SIFT descriptors, with a vocabulary learnt
from them too, so nothing is downloaded.
"""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.cluster.vq import kmeans2, vq

_NEXT = (1, 2, 3, 4, 6, 8)  # the photos that follow in name order
_MOST_ALIKE = 16
_WORDS, _SAMPLES = 64, 50_000


def likely_pairs(count: int, descriptors: Callable[[int], np.ndarray]) -> set[tuple[int, int]]:
    """At most 22 for each photo, the lower index first. `descriptors(i)` is `[K, 128]`."""
    pairs = {(i, i + step) for step in _NEXT for i in range(count - step)}
    words = _vocabulary(count, descriptors)
    if words is None:
        return pairs
    looks = np.stack([_vlad(descriptors(i).astype(np.float32), words) for i in range(count)])
    for i, look in enumerate(looks):
        ranked = (j for j in np.argsort(-(looks @ look)).tolist() if j != i)
        pairs |= {(min(i, j), max(i, j)) for j, _ in zip(ranked, range(_MOST_ALIKE), strict=False)}
    return pairs


def _vocabulary(count: int, descriptors: Callable[[int], np.ndarray]) -> np.ndarray | None:
    random, each = np.random.default_rng(0), _SAMPLES // count + 1
    sample = np.concatenate([random.permutation(descriptors(i))[:each] for i in range(count)])
    if len(sample) < _WORDS:
        return None
    sample = sample.astype(np.float32)
    with warnings.catch_warnings(action="ignore"):  # a word that nothing uses does no harm
        return kmeans2(sample, random.permutation(sample)[:_WORDS], minit="matrix")[0]


def _vlad(descriptors: np.ndarray, words: np.ndarray) -> np.ndarray:
    residuals = np.zeros_like(words)
    if len(descriptors):
        nearest = vq(descriptors, words)[0]
        np.add.at(residuals, nearest, descriptors - words[nearest])
    # Each word weighs the same, so that a repeated texture does not decide.
    return (residuals / np.linalg.norm(residuals, axis=1, keepdims=True).clip(1e-6)).ravel()
