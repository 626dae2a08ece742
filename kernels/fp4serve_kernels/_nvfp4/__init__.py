"""The number format: its bits, its tensor and its quantiser."""
