"""Reads MoE layers from checkpoints. `plan` reads only headers, and `loader` reads the values."""
