"""`a2a-actors admin`: the commands for whoever operates an agent."""
