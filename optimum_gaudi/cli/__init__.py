"""The commands. Importing them does not import torch.

`gaudi-spawn` (spawn.py, supervisor.py) runs a starter: torchrun, mpirun or deepspeed. The starter runs one monitor per
rank (monitor.py), and each monitor runs the script (rank.py) and reports back over TCP (connections.py).
What it observes of its rank (observer.py) feeds the watchdog (watchdog.py) and the decision to restart (restarts.py).
"""
