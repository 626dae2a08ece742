"""What the server and the integrations both know about checkpoints."""
