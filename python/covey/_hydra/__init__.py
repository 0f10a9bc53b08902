"""What the launcher in hydra_plugins does."""
