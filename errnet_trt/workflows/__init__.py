"""One function per command. Each returns a frozen result."""
