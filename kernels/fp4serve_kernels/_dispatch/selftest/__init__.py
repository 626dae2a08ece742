"""The self-test checks each kernel on the GPU that it will serve on."""
