"""The program behind the `fp4serve` command. Nothing in it is for other code to import.

A request goes from frontend/ through engine/ to the kernels, on weights that models/ has loaded.
"""

__version__ = "0.1.0"
