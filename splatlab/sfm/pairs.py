"""Which photos to match, where matching all with all would take too long.

Photos that look alike are found by VLAD over their own SIFT descriptors, with a vocabulary learnt
from them too, so nothing is downloaded. In a survey, GPS tags name most of the pairs.
"""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.cluster.vq import kmeans2, vq
from scipy.spatial import KDTree

_NEXT, _MOST_ALIKE = (1, 2, 3, 4, 6, 8), 16  # the photos that follow in name order; by looks
_NEAREST, _NEXT_WITH_GPS, _MOST_ALIKE_WITH_GPS = 14, (1, 2), 6
_SURVEY_METRES = 20  # the least spread at which a phone's tags tell neighbours from the rest
_WORDS, _SAMPLES = 64, 50_000


def likely_pairs(
    count: int,
    descriptors: Callable[[int], np.ndarray],  # of a photo, [K, 128]
    sites: np.ndarray | None = None,  # [count, 3] in metres; NaN without a tag
) -> set[tuple[int, int]]:
    """At most 22 for each photo, the lower index first."""
    nearest = {} if sites is None else _nearest_by_gps(sites)
    words, looks = _vocabulary(count, descriptors), None
    if words is not None:
        looks = np.stack([_vlad(descriptors(i).astype(np.float32), words) for i in range(count)])
    pairs = set()
    for i in range(count):
        steps, alike = (
            (_NEXT_WITH_GPS, _MOST_ALIKE_WITH_GPS) if i in nearest else (_NEXT, _MOST_ALIKE)
        )
        partners = [i + step for step in steps if i + step < count] + nearest.get(i, [])
        if looks is not None:
            partners += [j for j in np.argsort(-(looks @ looks[i])).tolist() if j != i][:alike]
        pairs |= {(min(i, j), max(i, j)) for j in partners}
    return pairs


def _nearest_by_gps(sites: np.ndarray) -> dict[int, list[int]]:
    tagged = np.flatnonzero(np.isfinite(sites[:, 0]))
    ground = sites[tagged, :2]
    spread = np.median(np.linalg.norm(ground - np.median(ground, axis=0), axis=1))
    if len(tagged) <= _NEAREST or spread < _SURVEY_METRES:
        return {}
    nearest = tagged[KDTree(ground).query(ground, _NEAREST + 1)[1]].tolist()
    return {
        i: [j for j in near if j != i][:_NEAREST]
        for i, near in zip(tagged.tolist(), nearest, strict=True)
    }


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
