"""Running admitted work: the queue, the worker, and each batch's copies and kernels."""
