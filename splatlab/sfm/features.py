"""SIFT features and their matches, by COLMAP's rules but several times faster on a CPU.

OpenCV's SIFT is vectorised where COLMAP's is not, and exact matching is one matrix product.
"""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

_CONTRAST = 0.02  # COLMAP's; OpenCV's default finds little on plain surfaces
_MAX_RATIO, _MAX_ANGLE = 0.8, 0.7  # between descriptors: best to second best, and best in radians
_NORM = 512  # of a descriptor, so that it fits in bytes
_ROWS = 512  # of the similarity matrix at a time, which then stay in cache


class Features(NamedTuple):
    points: np.ndarray  # [K, 2] float32; the centre of the first pixel is (0.5, 0.5)
    descriptors: np.ndarray  # [K, 128] uint8, RootSIFT


def find_features(photo: Path, mask: Path | None, count: int) -> Features:
    """The `count` best of those where `mask`, of the photo's size, is not black."""
    grey, keep = _read_grey(photo), None if mask is None else _read_grey(mask)
    sift = cv2.SIFT.create(contrastThreshold=_CONTRAST, enable_precise_upscale=True)
    # By contrast alone, as OpenCV chooses, fine specks win, and half as many of those match.
    found = sorted(sift.detect(grey, keep), key=lambda point: -point.size * point.response)
    if not found:
        return Features(np.empty((0, 2), np.float32), np.empty((0, 128), np.uint8))
    keypoints, descriptors = sift.compute(grey, found[:count])
    points = np.array([point.pt for point in keypoints], np.float32) + 0.5
    roots = np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(1))
    return Features(points, (_NORM * roots).round().clip(max=255).astype(np.uint8))


def match_features(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Index pairs `[M, 2]` of descriptors `[K, 128]` that are clearly each other's nearest."""
    if min(len(first), len(second)) < 2:
        return np.empty((0, 2), np.uint32)
    first, second = first.astype(np.float32) / _NORM, second.astype(np.float32) / _NORM
    partners, is_clear = _nearest(first, second)
    ours = np.flatnonzero(is_clear)
    back, is_clear = _nearest(second[partners[ours]], first)
    ours = ours[is_clear & (back == ours)]
    return np.column_stack([ours, partners[ours]]).astype(np.uint32)


def _nearest(queries: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each unit vector, the index of its nearest, and whether that passes the ratio test."""
    nearest, cosines = np.empty(len(queries), int), np.empty((2, len(queries)), np.float32)
    for start in range(0, len(queries), _ROWS):
        block = slice(start, start + _ROWS)
        similarity = queries[block] @ others.T
        nearest[block] = similarity.argmax(1)
        at_best = np.arange(len(similarity)), nearest[block]
        cosines[0, block] = similarity[at_best]
        similarity[at_best] = 0
        cosines[1, block] = similarity.max(1)
    best, second_best = np.arccos(cosines.clip(max=1))
    return nearest, (best < _MAX_ANGLE) & (best < _MAX_RATIO * second_best)


def _read_grey(path: Path) -> np.ndarray:
    """`cv2.imread` cannot open a path with accents on Windows."""
    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert image is not None
    return image
