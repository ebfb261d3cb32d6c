"""Runs a script with DeepSpeed on gloo alone. Its shared-memory kernel for CPUs takes over a minute to compile."""

import runpy
import sys

import deepspeed

if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__ = {}
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
