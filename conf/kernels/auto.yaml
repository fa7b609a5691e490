preset: auto
