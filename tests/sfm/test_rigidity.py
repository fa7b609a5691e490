import numpy as np
from scipy.sparse import csr_array

from splatlab.sfm.rigidity import rigid_groups


def sees(*tracks):
    """Of 9 cameras, with 20 points for each track."""
    return csr_array(np.array([np.isin(range(9), track) for track in tracks], int).repeat(20, 0).T)


def test_cameras_that_could_slide_or_scale_are_set_apart():
    chain, hinged, loose = [(0, 1, 2), (1, 2, 3), (2, 3, 4)], [(4, 5, 6)] * 3, [(0, 7)]
    assert rigid_groups(sees(*chain, *hinged, *loose)) == [[0, 1, 2, 3, 4], [5, 6], [7]]
    assert rigid_groups(sees(*chain, *hinged, (3, 4, 5))) == [[0, 1, 2, 3, 4, 5, 6]]
    assert rigid_groups(sees((0,))) == []
