"""Implements the NVFP4 number format."""
