"""From a request to checked work that has been admitted, whatever carried it."""
