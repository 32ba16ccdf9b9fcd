"""The private names of other libraries that we depend on, apart from Trainer's (see trainer/upstream.py).

Each must be listed in `names.py`, which checks them at start-up.
"""
