"""Tools for those who work on uopd. Run one from the root, as in `python -m scripts.bench`."""
