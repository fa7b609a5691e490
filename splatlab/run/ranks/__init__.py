"""A run on several devices: what its first rank does, and what the others do."""
