"""Each CUDA op beside the torch twin that defines it."""
