"""The frontends decode, validate and admit requests, and then submit them to the engine."""
