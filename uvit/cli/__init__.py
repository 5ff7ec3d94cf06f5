"""The `uvit` command, and all flags."""
