"""The NVFP4 number format and its tensor class."""
