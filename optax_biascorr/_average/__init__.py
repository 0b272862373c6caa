"""The bias-corrected exponential moving average (EMA). Start with ``average.py``."""
