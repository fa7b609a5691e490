"""Rays for a radiance field, as parts that work in any torch DataLoader.

photos = TrainingPhotos([load_scene(SceneOptions(path="lego"))])
loader = DataLoader(
    SceneDataset(photos),
    batch_sampler=UniformSampler(photos, batch_size=4096, steps=range(1000)),
    collate_fn=RayCollator(photos),
)
"""
