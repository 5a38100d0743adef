# docker build --file deploy/Dockerfile --tag IMAGE .
# One image for the head and the workers. Torch bundles CUDA, so a node needs only NVIDIA's driver.
FROM rayproject/ray:2.61.0-py314
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --chown=ray . /home/ray/checkout
WORKDIR /home/ray/checkout
# The lower bounds in pyproject.toml replace the old libraries in Ray's image.
RUN pip install --no-cache-dir ".[nbis,wsq]"
