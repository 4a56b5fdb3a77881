"""What an agent's author writes against: `Agent`, `Turn` and the outcomes."""
