"""Parses a script's arguments as strictly as `fp4serve` does its own."""

import argparse
import collections
import sys


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Refuse a repeated flag, of which argparse would silently take the last."""
    parser.allow_abbrev = False  # An abbreviation would hide a repeat.
    flags = (word.partition("=")[0] for word in sys.argv[1:] if word.startswith("--"))
    for flag, count in collections.Counter(flags).items():
        if count > 1:
            parser.error(f"{flag} is given more than once")
    return parser.parse_args()
