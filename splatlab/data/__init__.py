"""Scene readers, the photo cache, tiles and the demo scene."""
