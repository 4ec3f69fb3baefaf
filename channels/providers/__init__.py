"""One module or package for each channel type. `registry.py` lists them."""
