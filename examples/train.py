"""Harden a vision tower with AdPO. With no arguments, it trains the demo's pocket model.

accelerate launch examples/train.py --config examples/configs/smolvlm-cpu.yaml --dataset_name photos/
"""

import sys

from trl_adpo.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
