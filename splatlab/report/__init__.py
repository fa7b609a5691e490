"""From a folder of runs to tables, plots and pages. It reads small files only, and no torch."""
