FROM python:3.15-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/counterfoil \
    && /opt/counterfoil/bin/pip install --no-cache-dir --constraint requirements.lock ".[services,stripe]"

FROM python:3.15-slim
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin counterfoil
COPY --from=build /opt/counterfoil /opt/counterfoil
ENV PATH=/opt/counterfoil/bin:$PATH PYTHONUNBUFFERED=1
# A number, so that an orchestrator can tell that it is not root.
USER 10001:10001
EXPOSE 8000
# The image has no curl. urlopen raises on a 503.
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/readyz')"]
ENTRYPOINT ["counterfoil"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
