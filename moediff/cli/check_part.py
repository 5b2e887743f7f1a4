"""One part of `moediff bench check`, which runs this module with the part's name and a folder."""

import sys
from pathlib import Path

from moediff.cli.main import main
from moediff.tools.bench.check.context import run_part

if __name__ == "__main__" and (failures := run_part(sys.argv[1], Path(sys.argv[2]), main)):
    sys.exit(f"wrong results or errors in {'; '.join(dict.fromkeys(failures))}")
