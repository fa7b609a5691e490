# Its own settings are under `nerf` and `data.rays`.
kind: nerf
