"""`splatlab export`: a run's splats and cameras as files for other tools."""
