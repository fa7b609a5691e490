"""Features, matches and poses, by pycolmap. `job.solve` runs this module as a program."""

import itertools
import json
import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap

from splatlab.sfm.job import JOB, SOLUTION, Group, Job, Placed, Solution
from splatlab.sfm.pairs import likely_pairs

Report = Callable[[str, str, int, int], None]  # stage, unit, total, done

_BLOCK = 16  # photos whose pairs are matched together, since each call indexes its photos anew


def reconstruct(job: Job, folder: Path, report: Report) -> Solution:
    database = folder / "database.db"
    pycolmap.set_random_seed(0)
    _extract(job, database, partial(report, "Finding features", "photo", len(job.names)))
    with pycolmap.Database.open(database) as opened:
        by_name = {image.name: image.image_id for image in opened.read_all_images()}
        ids = [by_name[name] for name in job.names]
        features = [opened.num_keypoints_for_image(image_id) for image_id in ids]
        if job.all_pairs:
            pairs = set(itertools.combinations(range(len(ids)), 2))
        else:
            pairs = likely_pairs(len(ids), lambda i: opened.read_descriptors(ids[i]).data)
    _match(job, database, pairs, partial(report, "Matching", "pair", len(pairs)))
    models = _map(job, database, partial(report, "Placing cameras", "photo", len(job.names)))
    return _solution(job, models, features)


def _extract(job: Job, database: Path, report: Callable[[int], None]) -> None:
    options = pycolmap.FeatureExtractionOptions(num_threads=job.threads)
    options.max_image_size = max(max(group.size) for group in job.groups)
    done, at_once = 0, 2 * job.threads
    report(done)
    for group in job.groups:
        with pycolmap.Database.open(database) as opened:
            camera_id = opened.write_camera(_first_guess(group, job.lens))
        reader = pycolmap.ImageReaderOptions(existing_camera_id=camera_id, camera_model=job.lens)
        for start in range(0, len(group.ids), at_once):
            names = [job.names[i] for i in group.ids[start : start + at_once]]
            pycolmap.extract_features(
                database, job.copies, names, pycolmap.CameraMode.SINGLE, reader, options
            )
            report(done := done + len(names))


def _first_guess(group: Group, lens: str) -> pycolmap.Camera:
    focal, is_stated = 0.5 if "FISHEYE" in lens else 1.2, False  # in longer sides
    if group.original is not None:
        try:
            stated = pycolmap.infer_camera_from_image(group.original)
        except (ValueError, RuntimeError, TypeError) as error:  # a format or name beyond COLMAP
            print(f"No focal length from EXIF: {error}", file=sys.stderr)
        else:
            if is_stated := stated.has_prior_focal_length:
                focal = stated.focal_length / max(stated.width, stated.height)
    camera = pycolmap.Camera.create_from_model_name(0, lens, focal * max(group.size), *group.size)
    camera.has_prior_focal_length = is_stated
    return camera


def _match(
    job: Job, database: Path, pairs: set[tuple[int, int]], report: Callable[[int], None]
) -> None:
    ordered = sorted(pairs, key=lambda pair: (pair[0] // _BLOCK, pair[1], pair[0]))
    at_once, listed = int(np.clip(len(pairs) // 3, 32, 256)), database.with_name("pairs.txt")
    options = pycolmap.FeatureMatchingOptions(num_threads=job.threads)
    pairing = pycolmap.ImportedPairingOptions(match_list_path=listed)
    for start in range(0, len(ordered), at_once):
        report(start)
        lines = (f"{job.names[i]} {job.names[j]}\n" for i, j in ordered[start : start + at_once])
        listed.write_text("".join(lines))
        pycolmap.match_image_pairs(database, options, pairing)


def _map(job: Job, database: Path, report: Callable[[int], None]) -> list[pycolmap.Reconstruction]:
    """The largest first."""
    options = pycolmap.IncrementalPipelineOptions(num_threads=job.threads, random_seed=0)
    options.min_model_size = int(np.clip(len(job.names) // 4, 3, 10))
    done = 0

    def advance(to: int | None = None) -> None:
        nonlocal done
        report(done := done + 1 if to is None else to)

    advance(0)
    models = pycolmap.incremental_mapping(
        *(database, job.copies, database.with_name("models"), options),
        initial_image_pair_callback=partial(advance, 2),
        next_image_callback=advance,
    )
    return sorted(models.values(), key=lambda model: -model.num_reg_images())


def _solution(job: Job, models: list[pycolmap.Reconstruction], features: list[int]) -> Solution:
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
