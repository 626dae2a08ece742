"""Metrics, logs, progress bars and the HTTP endpoints that operators watch."""
