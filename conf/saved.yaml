# The primary config with resume= or repeat=. The saved run gives every setting, so a group's file
# counts only if the command line names it.
defaults:
  - config
  - override data: null
  - override tiling: null
  - override model: null
  - override kernels: null
  - override trainer: null
  - override logger: null
  - override recipe: null
