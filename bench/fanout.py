"""`python -m bench.fanout`: sweep 1 to 10,000 subscribers, embedded and over sockets, and plot the result."""

from bench.environment import run_inside

if __name__ == "__main__":
    run_inside("bench.sweep")
