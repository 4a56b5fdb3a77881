"""The actors. Each owns its state alone, and changes it only while it handles a message."""
