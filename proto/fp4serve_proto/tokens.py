"""Bearer tokens, and files of them. No message here quotes one."""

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


def read_tokens(path: str | os.PathLike[str]) -> list[str]:
    """One on each line that is neither blank nor a # comment. Every fault is a ValueError."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    lines = enumerate(map(str.strip, text.splitlines()), 1)
    return [
        check_token(line, f"line {number} of {path}")
        for number, line in lines
        if line and not line.startswith("#")
    ]
