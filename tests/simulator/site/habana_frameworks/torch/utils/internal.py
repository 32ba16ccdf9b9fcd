from hpusim.mode import is_lazy

__all__ = ["is_lazy"]
