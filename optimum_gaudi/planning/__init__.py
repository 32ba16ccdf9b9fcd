"""Says how much memory a job needs, without a card or any weights.

A twin of the model (twin.py) is set up as the trainer would (rehearsal.py), and runs one pass on fake tensors
(trace.py). estimate.py adds what the layout holds, and advice.py looks for changes that make the job fit.
"""
