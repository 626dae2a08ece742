"""Importing this adds copies of the CPU backend, each of which misbehaves after its launch."""

import os
import signal
import time

import torch

from fp4serve_kernels import _backends
from fp4serve_kernels._backends.cpu import Cpu


def backend(afterwards):
    class Faulty(Cpu):
        name = afterwards.__name__

        def launch(self, problems, events):
            super().launch(problems, events)
            afterwards(problems[0])

    _backends.BACKENDS += (Faulty(),)


@backend
def loses_a_product(problem):
    problem.out[-1, -1] += 4


@backend
def flushes_subnormals(problem):
    if problem.weights.spec[1:3] == (127, 16):
        problem.out[1:8] = 0


@backend
def underflows_on_the_way(problem):
    if problem.a_global_scale < 1e-20:
        problem.out.zero_()


@backend
def mistakes_up_s_scale(problem):
    problem.out[:, problem.weights.spec.split :] *= 1.001


@backend
def overruns(problem):
    rows, n = problem.out.shape
    problem.out.as_strided((rows + 1, n), (n, 1))[-1, 0] = 0


@backend
def raises(problem):
    raise RuntimeError("CUDA error: an illegal memory access\nwith advice on debugging")


@backend
def segfaults(problem):
    os.kill(os.getpid(), signal.SIGSEGV)


@backend
def prints(problem):
    print("something, with no end of line", end="")


@backend
def sleeps(problem):
    time.sleep(3600)


@backend
def sleeps_through_the_alarm(problem):
    signal.alarm(0)
    time.sleep(3600)


@backend
def runs_out_of_memory(problem):
    raise torch.OutOfMemoryError("CUDA out of memory")


@backend
def meets_bad_memory(problem):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


class DoesNotLoad(Cpu):
    name = "does_not_load"

    def variants(self, device):
        return [variant._replace(failure="no room") for variant in super().variants(device)]


_backends.BACKENDS += (DoesNotLoad(),)


@backend
def is_killed(problem):
    os.kill(os.getpid(), signal.SIGKILL)
