"""The service beside a route of its own that discards the body: python benchmarks/host.py [PART...]

The parts are in service.py. This file hides the package `host` from every script in its folder, so all it does is get
out of the way.
"""

import importlib
import sys
from pathlib import Path

sys.path.sort(key=lambda folder: Path(folder).resolve() == Path(__file__).resolve().parent)

if __name__ == "__main__":
    importlib.import_module("service").main(sys.argv[1:])
else:
    del sys.modules[__name__]
    importlib.import_module(__name__)
