"""Decides which kernels may serve a device, and which of them runs each call."""
