"""The stages of one consumer transaction. `processor.py` runs them."""
