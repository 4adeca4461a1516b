# Any image with Rust, bash, a C compiler, a static C library and CA certificates will do.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-slim-bookworm

FROM ${BUILD_IMAGE} AS build
# In an image without rustup, set this to the path of an llvm-profdata that matches the image's rustc.
ARG LLVM_PROFDATA=
RUN [ -n "$LLVM_PROFDATA" ] || rustup component add llvm-tools
WORKDIR /breakerd
COPY Cargo.toml Cargo.lock proxy.toml ./
COPY deploy/build-tuned deploy/
COPY deploy/trainer deploy/trainer
COPY tests/kit tests/kit
COPY fuzz fuzz
COPY src src
# The files are touched because cargo goes by file times, and could mistake a cached build of other sources for this one.
RUN --mount=type=cache,target=/breakerd/target,sharing=locked \
    touch src/lib.rs src/main.rs deploy/trainer/main.rs tests/kit/src/lib.rs \
    && RUSTFLAGS='-C target-feature=+crt-static' bash deploy/build-tuned \
    && cp target/tuned/breakerd /usr/local/bin/breakerd \
    && mkdir -p /state/breakerd

FROM scratch
LABEL org.opencontainers.image.title="breakerd" \
      org.opencontainers.image.description="A circuit-breaker sidecar for payment gateways"
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /usr/local/bin/breakerd /usr/local/bin/breakerd
COPY --from=build --chown=65532:65532 /state /var/lib
ENV PATH=/usr/local/bin
# This puts the journal's default folder in the volume. Setting state_dir instead would keep breakerd from starting
# on a read-only root with no volume.
ENV XDG_STATE_HOME=/var/lib
VOLUME /var/lib/breakerd
# `run` and `health` find a proxy.toml mounted here. Setting BREAKERD_CONFIG instead would rule out BREAKERD_UPSTREAM.
WORKDIR /etc/breakerd
# The user is a number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8480 8481
HEALTHCHECK --interval=5s --timeout=3s --start-period=5s CMD ["breakerd", "health"]
ENTRYPOINT ["breakerd"]
CMD ["run"]
