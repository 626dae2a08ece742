# A Debian or Ubuntu with Python 3.11 or later and its venv module, and a glibc up to 2.41, since
# later ones clash with nvcc 13.0's headers. It needs no CUDA: torch's wheels bring the libraries,
# and the container runtime brings the driver.
ARG BASE_IMAGE=python:3.12-slim-bookworm


FROM ${BASE_IMAGE} AS environment
ENV PATH=/opt/fp4serve/bin:$PATH
ARG PIP_NO_CACHE_DIR=1
COPY pyproject.toml constraints.txt /opt/fp4serve/share/
WORKDIR /opt/fp4serve/share
# Before the sources come, so that changing them does not fetch torch again. Triton comes with
# torch, and is a compiler that nothing here uses.
RUN python3 -m venv /opt/fp4serve \
    && python -c 'import tomllib; it = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
        extras = it["optional-dependencies"]; \
        open("run.txt", "w").write("\n".join(it["dependencies"] + extras["hub"])); \
        open("build.txt", "w").write("\n".join(extras["nvcc"] + extras["cutlass"]))' \
    && pip install --constraint constraints.txt --requirement run.txt \
    && pip uninstall --yes triton


FROM environment AS builder
ARG PIP_NO_CACHE_DIR=1
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && pip install --constraint constraints.txt --requirement build.txt
WORKDIR /source
# `fp4serve build` would do, but then any change to the server would compile CUTLASS again.
COPY kernels kernels
RUN PYTHONPATH=kernels FP4SERVE_CACHE_DIR=/built python -B -c \
    'from fp4serve_kernels._native import build, build_config; print(*map(build.build_library, build_config.ALL))'
COPY . .
RUN pip install --no-deps --prefix /staged . && install --mode 644 /built/*.so /staged/lib


FROM environment
COPY --from=builder /staged /opt/fp4serve
RUN useradd --uid 10001 --user-group --home-dir /var/cache/fp4serve --no-log-init fp4serve \
    && install --directory --owner fp4serve --group fp4serve /var/cache/fp4serve /var/lib/fp4serve
USER 10001:10001
WORKDIR /
# XDG_STATE_HOME puts the default store in the volume below. `container` tells the server that its
# host name will not last.
ENV FP4SERVE_LISTEN=0.0.0.0:50051 \
    FP4SERVE_METRICS=0.0.0.0:8451 \
    FP4SERVE_ALLOW_PUBLIC_METRICS=true \
    FP4SERVE_DEVICE=cuda \
    FP4SERVE_CACHE_DIR=/var/cache/fp4serve \
    HF_HOME=/var/cache/fp4serve/huggingface \
    XDG_STATE_HOME=/var/lib \
    container=oci \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /var/lib/fp4serve
EXPOSE 50051 8451
HEALTHCHECK --interval=10s --timeout=5s --start-period=1h \
    CMD ["python", "-m", "fp4serve_server.probe"]
ENTRYPOINT ["fp4serve"]
CMD ["serve"]
