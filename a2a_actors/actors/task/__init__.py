"""One task: its state machine, the actor that carries out its effects, and its turns."""
