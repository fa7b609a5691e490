"""A hash-grid radiance field, which NerfAcc marches through and composites."""
