"""Pages for whoever runs the agent."""
