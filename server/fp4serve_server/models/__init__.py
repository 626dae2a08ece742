"""Loads weights from checkpoints, uploads and the store, and keeps them resident by name."""
