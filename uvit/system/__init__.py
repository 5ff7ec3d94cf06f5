"""Errors, paths, storage and the machine's resources."""
