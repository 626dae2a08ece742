"""The HOST:PORT syntax, which both the server's flags and the client's addresses use."""

import re

DEFAULT_ADDRESS = "127.0.0.1:50051"
LARGEST_PORT = 65535
# Its groups are an IPv6 host without its brackets, any other host, and the port.
HOST_AND_PORT = re.compile(r"(?:\[([^\[\]\s]+)\]|([^:\[\]\s]+)):([0-9]{1,5})")
