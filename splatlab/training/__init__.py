"""Lightning modules, and the callbacks that make up a run."""
