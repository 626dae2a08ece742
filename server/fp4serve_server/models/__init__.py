"""What is resident, and under which names."""
