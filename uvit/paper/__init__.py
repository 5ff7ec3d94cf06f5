"""The experiments of the paper, and its tables and figures."""
