"""What the rest needs of a device and of torch."""
