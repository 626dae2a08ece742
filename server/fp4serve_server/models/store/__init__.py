"""`--store` keeps uploaded weights on disk, in one file for each name."""
