"""Queuing one batch on a device: its copies in, its kernels, and its copies out."""
