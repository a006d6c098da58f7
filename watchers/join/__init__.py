"""From stored keys to entries, by pure rules."""
