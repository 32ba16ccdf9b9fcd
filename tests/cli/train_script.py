"""A user's script: trains a pickled `Job` on whatever ranks it was started on, and leaves each rank's result."""

import pickle
import sys
from pathlib import Path

import torch.distributed as dist

from tests.support.runs import train

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    result = train(pickle.loads((folder / "job").read_bytes()))
    (folder / f"result{dist.get_rank()}").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
