"""The training step that every command runs. Start reading at `trainer.py`."""
