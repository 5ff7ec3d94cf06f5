"""Printing where the output's encoding is narrow, as in a Windows pipe."""

import io
import sys


def print_any_character() -> None:
    """A character that the encoding lacks is printed as its escape, as it is on stderr, and stops nothing."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
