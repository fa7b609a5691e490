"""File formats. Each reader gives a `Capture`, in the coordinates of its input."""
