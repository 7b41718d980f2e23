"""`steplab publish`: posts a report to GitHub."""
