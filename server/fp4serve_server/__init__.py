"""The server. A call goes transports/ -> service -> decode -> worker -> kernels, and back."""

__version__ = "0.1.0"
