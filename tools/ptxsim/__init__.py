"""An interpreter for PTX that lets tests run the GPU kernels on a CPU. See README.md."""
