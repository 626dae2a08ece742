"""Several servers as one: `fleet` is the way in."""
