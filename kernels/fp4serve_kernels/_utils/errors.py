"""Bad input raises ValueError or TypeError. Everything about the machine raises this."""


class DeviceError(RuntimeError):
    """A GPU cannot be used, its kernels cannot be built, or a launch failed."""
