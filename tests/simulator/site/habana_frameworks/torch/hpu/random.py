import torch

_gen = torch.ops.hpusim.default_generator()
default_generators = (_gen,)
# DTensor wants a 16-byte (seed, offset) state between set_rng_ctx and unset_rng_ctx; each pair seeds its own stream.
_philox, _saved = [_gen.initial_seed(), 0], []


def set_rng_ctx(name):
    _saved.append(_gen.get_state())


def unset_rng_ctx(name):
    _gen.set_state(_saved.pop())


def get_rng_state(device="hpu"):
    return torch.tensor(_philox, dtype=torch.uint64, device="cpu").view(torch.uint8) if _saved else _gen.get_state()


def set_rng_state(new_state, device="hpu"):
    if _saved:
        _philox[:] = new_state.cpu().view(torch.uint64).tolist()
        _gen.manual_seed(hash(tuple(_philox)))
    else:
        _gen.set_state(new_state)


def manual_seed(seed):
    _gen.manual_seed(int(seed))
    _philox[:] = _gen.initial_seed(), 0
    return _gen


def get_rng_state_all():
    return [get_rng_state()]


def set_rng_state_all(new_states):
    set_rng_state(list(new_states)[0])


def manual_seed_all(seed):
    manual_seed(seed)


def initial_seed():
    return _gen.initial_seed()
