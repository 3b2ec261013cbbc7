"""`python main.py ...` in a checkout is `recipe-launcher ...` once installed."""

from launcher.cli.main import run

if __name__ == "__main__":
    run()
