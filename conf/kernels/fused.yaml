preset: fused
