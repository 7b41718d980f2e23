"""The one training step that every command uses."""
