backend: tensorboard
