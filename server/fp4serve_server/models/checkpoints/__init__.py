"""What only a server needs of a checkpoint: its memory, its report and its fingerprints."""
