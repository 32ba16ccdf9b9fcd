"""The card's random stream, which is separate from the host's."""

import torch

__all__ = [
    "default_generators",
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "set_rng_ctx",
    "set_rng_state",
    "set_rng_state_all",
    "unset_rng_ctx",
]

_generator = torch.ops.hpusim.default_generator()
default_generators = (_generator,)

# Between set_rng_ctx and unset_rng_ctx, DTensor wants a 16-byte (seed, offset) state. Each pair seeds its own stream.
_philox = [_generator.initial_seed(), 0]
_suspended_states = []


def _check_index(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index:
        raise RuntimeError(f"A process has one HPU generator, at index 0; got {device}")


def set_rng_ctx(name):
    _suspended_states.append(_generator.get_state())


def unset_rng_ctx(name):
    _generator.set_state(_suspended_states.pop())


def get_rng_state(device="hpu"):
    _check_index(device)
    if _suspended_states:
        return torch.tensor(_philox, dtype=torch.uint64, device="cpu").view(torch.uint8)
    return _generator.get_state()


def set_rng_state(new_state, device="hpu"):
    _check_index(device)
    if _suspended_states:
        _philox[:] = new_state.cpu().view(torch.uint64).tolist()
        _generator.manual_seed(hash(tuple(_philox)))
    else:
        _generator.set_state(new_state)


def get_rng_state_all():
    return [get_rng_state()]


def set_rng_state_all(new_states):
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed):
    _generator.manual_seed(int(seed))
    _philox[:] = _generator.initial_seed(), 0
    return _generator


manual_seed_all = manual_seed


def initial_seed():
    return _generator.initial_seed()
