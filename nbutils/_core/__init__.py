"""What the library packages share. Nothing here is public."""
