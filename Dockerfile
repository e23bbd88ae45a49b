# Triton Inference Server with errnet-trt in its Python, for the repositories that `errnet-trt package` writes.
# This image has never been built or run.
ARG TRITON=25.08
FROM nvcr.io/nvidia/tritonserver:${TRITON}-py3

COPY pyproject.toml README.md /src/
COPY errnet_trt /src/errnet_trt
# The server embeds Python 3.12, on which the source also runs.
RUN pip install --no-cache-dir --ignore-requires-python --only-binary=:all: /src && rm -r /src

EXPOSE 8000 8001 8002
CMD ["tritonserver", "--model-repository=/models"]
