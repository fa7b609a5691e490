"""Which cameras of a model are held in place by its points.

A global mapper also places a photo that is tied to the rest by one pair, and so can slide along
that pair's baseline: such a camera may end kilometres away, with no reprojection error.
"""

import numpy as np
from scipy.sparse import csr_array

_FEWEST_POINTS = 8


def rigid_groups(sees: csr_array) -> list[list[int]]:
    """Disjoint groups of cameras, the largest first. `sees [cameras, points]` holds ones.

    A group grows from the pair that shares most points. A camera joins it when it sees enough
    points that two of the group see, and so have triangulated.
    """
    shared = (sees @ sees.T).toarray()
    np.fill_diagonal(shared, 0)
    grown = []
    while shared.max(initial=0) >= _FEWEST_POINTS:
        members = np.zeros(len(shared), bool)
        members[[*np.unravel_index(shared.argmax(), shared.shape)]] = True
        while (joining := ~members & (sees @ (sees.T @ members > 1) >= _FEWEST_POINTS)).any():
            members |= joining
        shared[np.ix_(members, members)] = 0
        grown.append(set(np.flatnonzero(members).tolist()))

    groups, taken = [], set[int]()
    for group in sorted(grown, key=len, reverse=True):  # two groups can hinge on one camera
        groups.append(sorted(group - taken))
        taken |= group
    return sorted(filter(None, groups), key=len, reverse=True)
