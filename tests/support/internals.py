"""Every reach into the package's private state. Tests use these only where a user could observe nothing instead."""

from collections import Counter

from optimum_gaudi import ranks
from optimum_gaudi.balancing import plan
from optimum_gaudi.checkpoints import claim, export
from optimum_gaudi.layouts.pieces import local
from optimum_gaudi.layouts.tensor_parallel import SplitPiece
from optimum_gaudi.loading import pretrained
from optimum_gaudi.trainer import metrics, run_names

# A trainer's state


def prepare_model(trainer):
    """Convert, shard and fill the model as its first use would, without running it."""
    trainer._gaudi.prepare(trainer)


def whole_tensor(trainer, name, tensor):
    """The full values of one of the prepared model's tensors. Every rank must call it."""
    return trainer._gaudi.layout.gather_full(name, tensor)


def padding_of_split_weights(trainer):
    """For each weight that tensor parallelism cut, the values that this rank holds beyond the weight's true size."""
    weights, pieces = dict(trainer.model.named_parameters()), trainer._gaudi.layout.pieces
    split = {name: piece for name, piece in pieces.items() if isinstance(piece, SplitPiece)}
    return {name: piece.padding(local(weights[name])) for name, piece in split.items()}


def pretend_to_compile_per_shape(trainer):
    """Give a CPU trainer the defaults of a Gaudi, where buckets are on without being insisted on."""
    trainer._gaudi.device.compiles_per_shape = True


def pretend_memory(trainer, memory):
    trainer._gaudi.device.memory = lambda: memory


# The process's state


def forget_loading_plan():
    pretrained.set_loading_plan(None)


def measure_rates_with(clock, monkeypatch):
    """`clock` stands in for the `time` module."""
    monkeypatch.setattr(metrics, "time", clock)


# These last as long as the process, so call them on ranks that `on_ranks` started.


def before_each_call(module, name, action):
    function = getattr(module, name)

    def announced(*args, **kwargs):
        action()
        return function(*args, **kwargs)

    setattr(module, name, announced)


def before_each_exchange(action):
    before_each_call(ranks, "all_gather_json", action)


def remind_waiting_ranks_after(seconds):
    ranks._PATIENCE_SECONDS = seconds


def judge_exchanges_between_nodes(worth_it):
    """A tiny model's never are."""
    plan._BYTES_PER_SECOND = float("inf") if worth_it else 1.0


def export_through_scratch_files(file_size):
    export.IN_MEMORY_BYTES, export.FILE_SIZE = 0, file_size


# These take `monkeypatch`.


def take_silent_jobs_for_dead_after(seconds, monkeypatch):
    monkeypatch.setattr(claim, "_DEAD_AFTER_SECONDS", seconds)


def as_start_of_job(identity, restart, monkeypatch, past_first_run=False):
    """Make this process what a new rank of `gaudi-spawn --max_restarts` is."""
    monkeypatch.setenv("GAUDI_SPAWN_JOB", identity)
    monkeypatch.setenv("GAUDI_SPAWN_RESTART", str(restart))
    if past_first_run:
        monkeypatch.setenv("GAUDI_SPAWN_PAST_FIRST_RUN", "1")
    monkeypatch.setattr(run_names, "_begun", Counter())
