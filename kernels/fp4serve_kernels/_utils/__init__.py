"""These modules deal with devices and with torch."""
