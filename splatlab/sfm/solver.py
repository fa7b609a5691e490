"""From photos to poses, with pycolmap. `job.solve` runs this module as a program."""

import itertools
import json
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
import pycolmap
from scipy.sparse import csr_array

from splatlab.sfm.features import Features, find_features, match_features
from splatlab.sfm.job import GOOD_SHARE, JOB, SOLUTION, CameraGroup, Job, Placed, Solution
from splatlab.sfm.pairs import likely_pairs
from splatlab.sfm.rigidity import rigid_groups
from splatlab.sfm.staging import PANORAMA, mask_of

Report = Callable[[str, str, int, int], None]  # stage, unit, total, done
Progress = Callable[[int], None]  # done
Item = TypeVar("Item")
Result = TypeVar("Result")

_FEATURES = 4096  # of a photo; twice as many of a panorama
_TRACKS_A_PHOTO = 100  # that the global mapper starts from; it triangulates the rest at the end


def reconstruct(job: Job, folder: Path, report: Report) -> Solution:
    path, count = folder / "database.db", len(job.names)
    pycolmap.set_random_seed(0)
    cv2.setNumThreads(1)
    with pycolmap.Database.open(path) as database, pycolmap.DatabaseTransaction(database):
        cameras = _add_photos(job, database)
        features = _extract(job, cameras, partial(report, "Finding features", "photo", count))
        for index, found in enumerate(features):
            database.write_keypoints(index + 1, found.points)
        if job.all_pairs:
            pairs = list(itertools.combinations(range(count), 2))
        else:
            pairs = sorted(likely_pairs(count, lambda i: features[i].descriptors, job.sites))
        progress = partial(report, "Matching", "pair", len(pairs))
        _match(job, database, cameras, features, pairs, progress)

    solutions = []
    for mapper in job.mappers:
        progress = partial(report, f"Placing cameras ({mapper} mapper)", "photo", count)
        progress(0)
        models = _MAPPERS[mapper](job, path, progress)
        solutions.append(_solution(job, models, [len(found.points) for found in features], mapper))
        if len(solutions[-1].placed) >= GOOD_SHARE * count:
            break
    return max(solutions, key=lambda solution: len(solution.placed))


def _add_photos(job: Job, database: pycolmap.Database) -> dict[int, pycolmap.Camera]:
    """Returns each photo's camera. In the database, a photo's id is one more than ours."""
    cameras = {}
    for group in job.groups:
        camera, rig = _first_guess(group), pycolmap.Rig()
        camera.camera_id = database.write_camera(camera)
        rig.add_ref_sensor(camera.sensor_id)
        rig_id = database.write_rig(rig)
        for index in group.ids:
            name, cameras[index] = job.names[index], camera
            image = pycolmap.Image(name=name, camera_id=camera.camera_id, image_id=index + 1)
            database.write_image(image, use_image_id=True)
            frame = pycolmap.Frame(rig_id=rig_id)
            frame.add_data_id(image.data_id)
            database.write_frame(frame)
    return cameras


def _first_guess(group: CameraGroup) -> pycolmap.Camera:
    focal = group.focal
    if focal is None and group.original is not None:
        try:
            stated = pycolmap.infer_camera_from_image(group.original)
        except (ValueError, RuntimeError, TypeError) as error:  # a format or name beyond COLMAP
            print(f"No focal length from EXIF: {error}", file=sys.stderr)
        else:
            if stated.has_prior_focal_length:
                focal = stated.focal_length / max(stated.width, stated.height)
    pixels = max(group.size) * (focal or (0.5 if "FISHEYE" in group.lens else 1.2))
    camera = pycolmap.Camera.create_from_model_name(0, group.lens, pixels, *group.size)
    camera.has_prior_focal_length = focal is not None or group.lens == PANORAMA
    return camera


def _extract(job: Job, cameras: dict[int, pycolmap.Camera], progress: Progress) -> list[Features]:
    def extract(index: int) -> Features:
        copy = job.copies / job.names[index]
        count = _FEATURES * (2 if cameras[index].model_name == PANORAMA else 1)
        return find_features(copy, mask_of(copy) if mask_of(copy).exists() else None, count)

    return list(_in_threads(extract, range(len(job.names)), job.threads, progress))


def _match(
    job: Job,
    database: pycolmap.Database,
    cameras: dict[int, pycolmap.Camera],
    features: list[Features],
    pairs: list[tuple[int, int]],
    progress: Progress,
) -> None:
    options = pycolmap.TwoViewGeometryOptions()
    options.ransac.random_seed = 0

    def match(pair: tuple[int, int]) -> tuple[np.ndarray, pycolmap.TwoViewGeometry]:
        i, j = pair
        matches = match_features(features[i].descriptors, features[j].descriptors)
        return matches, pycolmap.estimate_two_view_geometry(
            cameras[i], features[i].points, cameras[j], features[j].points, matches, options
        )

    results = _in_threads(match, pairs, job.threads, progress)
    for (i, j), (matches, geometry) in zip(pairs, results, strict=True):
        if len(geometry.inlier_matches):
            database.write_matches(i + 1, j + 1, matches)
            database.write_two_view_geometry(i + 1, j + 1, geometry)


def _in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int, progress: Progress
) -> Iterator[Result]:
    progress(0)
    with ThreadPoolExecutor(threads) as pool:
        for done, result in enumerate(pool.map(work, items), 1):
            progress(done)
            yield result


def _map_globally(job: Job, database: Path, _: Progress) -> list[pycolmap.Reconstruction]:
    options = pycolmap.GlobalPipelineOptions(num_threads=job.threads, random_seed=0)
    options.mapper.track_required_tracks_per_view = _TRACKS_A_PHOTO
    # Most points of a survey are seen by two photos only.
    options.mapper.retriangulation.ignore_two_view_tracks = False
    options.mapper.bundle_adjustment.min_track_length = 2
    models = pycolmap.global_mapping(database, job.copies, database.with_name("global"), options)
    return [part for model in models.values() for part in _rigid_parts(model)]


def _rigid_parts(model: pycolmap.Reconstruction) -> Iterator[pycolmap.Reconstruction]:
    ids = sorted(model.reg_image_ids())
    rows = {image_id: row for row, image_id in enumerate(ids)}
    seen = [
        (rows[image_id], column)
        for column, point in enumerate(model.points3D.values())
        for image_id in {element.image_id for element in point.track.elements}
    ]
    places = np.array(seen, int).reshape(-1, 2).T
    sees = csr_array((np.ones(len(seen), int), tuple(places)), (len(ids), model.num_points3D()))
    for group in rigid_groups(sees):
        part = pycolmap.Reconstruction(model)
        for row in {*range(len(ids))} - {*group}:
            part.deregister_frame(part.image(ids[row]).frame_id)
        yield part


def _map_incrementally(
    job: Job, database: Path, progress: Progress
) -> list[pycolmap.Reconstruction]:
    options = pycolmap.IncrementalPipelineOptions(num_threads=job.threads, random_seed=0)
    options.min_model_size = int(np.clip(len(job.names) // 4, 3, 10))
    done = 0

    def advance(to: int | None = None) -> None:
        nonlocal done
        progress(done := done + 1 if to is None else to)

    models = pycolmap.incremental_mapping(
        database,
        job.copies,
        database.with_name("incremental"),
        options,
        initial_image_pair_callback=partial(advance, 2),
        next_image_callback=advance,
    )
    return list(models.values())


_MAPPERS = {"global": _map_globally, "incremental": _map_incrementally}


def _solution(
    job: Job, models: list[pycolmap.Reconstruction], features: list[int], mapper: str
) -> Solution:
    models = sorted(models, key=lambda model: -model.num_reg_images())
    best, *others = models or [pycolmap.Reconstruction()]
    placed, photo_ids = {}, {name: index for index, name in enumerate(job.names)}
    for image in map(best.image, best.reg_image_ids()):
        pose = np.vstack([image.cam_from_world().inverse().matrix(), (0, 0, 0, 1)])
        placed[photo_ids[image.name]] = Placed(pose, best.camera(image.camera_id).params.tolist())
    points = list(best.points3D.values())
    further = (len({*model.reg_image_ids()} - {*best.reg_image_ids()}) for model in others)
    return Solution(
        placed,
        np.array([point.xyz for point in points]).reshape(-1, 3),
        np.array([point.color for point in points], np.uint8).reshape(-1, 3),
        best.compute_mean_reprojection_error(),
        [count for count in further if count > 1],
        features,
        mapper,
    )


def main(folder: Path) -> None:
    progress = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints belongs in the log
    pycolmap.logging.logtostderr = True  # and in no files of glog's own

    def report(*line: str | int) -> None:
        print(json.dumps(line), file=progress, flush=True)

    job = pickle.loads((folder / JOB).read_bytes())
    (folder / SOLUTION).write_bytes(pickle.dumps(reconstruct(job, folder, report)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
