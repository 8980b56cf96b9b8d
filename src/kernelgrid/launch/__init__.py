"""What a kernel launch costs the host."""
