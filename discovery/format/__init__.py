"""What is stored: keys, cards and records. Nothing here does I/O."""
