"""Helpers for devices, tensor memory and torch.compile."""
