"""Self-contained pages: one shell, style sheet and sortable table for all of them."""
