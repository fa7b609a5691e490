# How do the recipes compare over many scenes? Here, data.path may name a folder of scenes.
trainer:
  color_corrected_scores: true

hydra:
  sweeper:
    params:
      recipe: preview,fast,quality
