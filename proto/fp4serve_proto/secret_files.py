"""Reads files of bearer tokens and keys. Every fault is a ValueError that quotes no secret."""

import codecs
import os
import re
from pathlib import Path

_TOKEN = re.compile(r"[!-~]{16,4096}")


def check_token(token: str, where: str) -> str:
    if not _TOKEN.fullmatch(token):
        raise ValueError(
            f"{where} is not a token: one has 16 to 4096 ASCII characters, and no spaces. "
            "`openssl rand -hex 32` makes one"
        )
    return token


def read_secret(path: str | os.PathLike[str], setting: str) -> bytes:
    """Read a file and drop its byte order marks, at which gRPC would silently stop reading PEM."""
    try:
        return Path(path).read_bytes().replace(codecs.BOM_UTF8, b"")
    except OSError as error:  # The secret itself may have been given in place of its path.
        raise ValueError(f"cannot read the file that {setting} names: {error.strerror}") from None


def read_tokens(path: str | os.PathLike[str], setting: str) -> list[str]:
    """Read one token from each line that is neither blank nor a # comment."""
    try:
        text = read_secret(path, setting).decode()
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    lines = enumerate(map(str.strip, text.splitlines()), 1)
    return [
        check_token(line, f"line {number} of {path}")
        for number, line in lines
        if line and not line.startswith("#")
    ]
