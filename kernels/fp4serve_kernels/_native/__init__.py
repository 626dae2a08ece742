"""Finds nvcc, builds the native libraries, and calls them."""
