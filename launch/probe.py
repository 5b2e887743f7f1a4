"""deepspeed [--hostfile hosts | --num_gpus N] launch/probe.py RUN [...]"""

import sys

from moediff.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["probe", *sys.argv[1:]]))
