"""Make one of the paper's tables or figures, in the environment that is active. See `--help`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paper.command import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
