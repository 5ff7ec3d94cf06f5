"""Jobs, the records they leave, and the runner."""
