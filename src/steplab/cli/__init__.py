"""The command line. Each command's file parses flags, calls and prints. Never imports torch."""
