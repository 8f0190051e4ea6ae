"""Write a random slice of Laguna-S (4.9 GB)."""

import argparse
from pathlib import Path

from support.laguna_files import write_slice

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print(write_slice(parser.parse_args().folder))
