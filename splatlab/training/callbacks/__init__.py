"""What happens between steps. A step takes milliseconds, so most calls here only count."""
