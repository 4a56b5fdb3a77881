"""The operations of an agent, for bindings (`service`) and for the program that embeds it (`embedded`)."""
