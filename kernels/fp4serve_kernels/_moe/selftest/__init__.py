"""The self-test's cases that need a layer's code, and so the entry point of its child process."""
