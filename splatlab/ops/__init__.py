"""Each CUDA op beside the torch reference that defines it."""
