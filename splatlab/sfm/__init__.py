"""`splatlab sfm`: camera poses for photos or a video."""
