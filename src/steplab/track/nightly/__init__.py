"""`steplab nightly`: builds, checks and measures each case, retests what got worse, and reports."""
