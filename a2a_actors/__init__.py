"""An actor-model runtime, on trio, for agents that speak A2A."""
