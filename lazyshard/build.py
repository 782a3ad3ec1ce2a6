"""Compiles lazyshard for the installed torch now, so that a job does not wait for it.

It does nothing if that is done already. LAZYSHARD_CACHE says where the library goes, and
LAZYSHARD_CUDA=ON makes it an error if the CUDA code cannot be built.
"""

import argparse
import sys

from lazyshard import _library


def _main() -> None:
    parser = argparse.ArgumentParser("python -m lazyshard.build", description=__doc__)
    parser.add_argument("--force", action="store_true", help="compile even if that is done")
    force = parser.parse_args().force
    try:
        prefix = _library.find_prefix(again=force)
        _library.load(prefix)
    except _library.BuildError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    print(f"library: {prefix / _library.LIBRARY}\nCUDA:    {_library.describe_cuda(prefix)}")


if __name__ == "__main__":
    _main()
