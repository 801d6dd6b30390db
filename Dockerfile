# Serves the model that is mounted at /model. docs/deploying.md says how to run it.
FROM python:3.15-slim

RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && useradd --uid 1000 --home-dir /data --create-home tutelage

# /data is the home and the working folder, so it gets the ratings, the downloads and the compiled kernels.
USER tutelage
WORKDIR /data
VOLUME /data
EXPOSE 8000

# The first start compiles kernels, and may download a model.
HEALTHCHECK --start-period=5m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["tutelage"]
CMD ["serve", "/model", "--host", "0.0.0.0", "--workspace", "/data/workspace"]
