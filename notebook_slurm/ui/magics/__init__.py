"""The IPython magics, each in a module of its own."""
