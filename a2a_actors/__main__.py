from .cli import main

main(prog_name="a2a-actors")
