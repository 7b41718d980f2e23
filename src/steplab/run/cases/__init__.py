"""From flags, sweep files and model lists to resolved cases."""
