"""The same workflow of trivial steps on each engine. Each runs embedded, in a process of its own."""
