"""The server. A call goes transports/ -> compute -> decode -> worker -> kernels, and back."""

__version__ = "0.1.0"
