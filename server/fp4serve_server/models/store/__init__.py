"""`--store`: uploaded weights on disk, one file for each name."""
