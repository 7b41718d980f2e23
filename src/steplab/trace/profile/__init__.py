"""`steplab profile`: records a case's steps, and analyses the traces."""
