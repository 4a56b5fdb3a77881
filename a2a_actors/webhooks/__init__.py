"""How a notification reaches a webhook: the sender contract, and the default sender."""
