"""One run on several devices: starting its processes, and what they exchange."""
