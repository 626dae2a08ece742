"""Makes text from a file or a peer safe to put in a message."""

_GAP = b" [...] "


def shortened(message: str, max_bytes: int) -> str:
    """Cut out the middle, since a message starts with its subject and ends with the reason."""
    data = message.encode(errors="backslashreplace")
    kept = (max_bytes - len(_GAP)) // 2
    if len(data) > max_bytes:
        data = data[:kept] + _GAP + data[-kept:]
    return data.decode(errors="ignore")


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
