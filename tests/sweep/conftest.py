from tests.run.conftest import empty_cwd, private_wandb, scene

__all__ = ["empty_cwd", "private_wandb", "scene"]
