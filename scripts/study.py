"""The same as `uc-jax study`. Run it with --help for its absl flags."""

import sys

from uc_jax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["study", *sys.argv[1:]]))
