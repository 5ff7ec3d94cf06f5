"""AttenFeed, the architectures built from it, and their weights."""
