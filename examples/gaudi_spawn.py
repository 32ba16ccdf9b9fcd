"""`gaudi-spawn` as a script: python examples/gaudi_spawn.py --world_size 8 train.py [arguments ...]"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    if find_spec("optimum_gaudi") is None:
        # Not installed: the launcher and the ranks both use this checkout.
        checkout = str(Path(__file__).resolve().parents[1])
        sys.path.insert(0, checkout)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))

    from optimum_gaudi.cli.spawn import main

    sys.exit(main())
