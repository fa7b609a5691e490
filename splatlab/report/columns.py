"""The quantities that a report shows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    key: str  # in metrics.json, but for LPIPS, which is named after its network
    title: str
    digits: int
    unit: float = 1.0
    sign: int = -1  # 1 if more is better


def _score(key: str, title: str, digits: int = 2) -> Metric:
    return Metric(key, title, digits, sign=1)


PSNRS = (  # from the least corrected to the most
    _score("psnr", "PSNR"),
    _score("psnr_lens", "PSNR, lens"),
    _score("psnr_pose_aligned", "PSNR, pose-aligned"),
    _score("psnr_pose_fitted", "PSNR, pose-fitted"),
    _score("psnr_color_corrected", "PSNR, colour-corrected"),
    _score("psnr_pose_aligned_color_corrected", "PSNR, aligned and corrected"),
    _score("psnr_pose_fitted_color_corrected", "PSNR, fitted and corrected"),
)
SSIM = _score("ssim", "SSIM", 4)
LPIPS = (Metric("lpips_alex", "LPIPS, AlexNet", 4), Metric("lpips_vgg", "LPIPS, VGG", 4))
SCORES = (*PSNRS, SSIM, _score("ssim_lens", "SSIM, lens", 4), *LPIPS)
COSTS = {
    "time": Metric("train_seconds", "time, s", 1),
    "memory": Metric("peak_gpu_bytes", "memory, GiB", 2, 2**30),
}
MODEL = (
    Metric("num_gaussians", "splats", 0),
    Metric("file_bytes", "file, MB", 1, 1e6),
    Metric("fps", "frames/s", 1, sign=1),
)
COUNTS = (*MODEL, Metric("steps", "steps", 0))
PROFILE = (
    Metric("profile.step_ms", "step, ms", 2),
    Metric("profile.data_wait_share", "data wait, %", 2, 0.01),
    Metric("profile.gpu_wait_share", "GPU wait, %", 1, 0.01),
)
