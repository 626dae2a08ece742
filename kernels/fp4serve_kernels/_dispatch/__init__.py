"""Which kernels may serve a device, and which of them gets a call."""
