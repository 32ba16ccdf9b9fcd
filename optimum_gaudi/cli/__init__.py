"""Commands. Importing them does not import torch."""
