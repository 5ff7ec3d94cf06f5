"""AttenFeed, the architectures built from it, and their weights."""

# Importing timm imports our registry (see uvit/__init__.py), which must not find a module of this folder half loaded.
import timm  # noqa: F401
