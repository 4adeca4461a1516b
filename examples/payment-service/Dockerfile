# librdkafka is built from source, which takes make, a C++ compiler and the headers of zlib and libcurl.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG RUN_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /payment-service
COPY Cargo.toml Cargo.lock ./
COPY src src
# touch: cargo goes by file times, and could take the cached build of other sources for a current one.
RUN --mount=type=cache,target=/payment-service/target,sharing=locked \
    touch src/main.rs \
    && cargo build --release --locked \
    && cp target/release/payment-service /usr/local/bin/payment-service

FROM ${RUN_IMAGE}
COPY --from=build /usr/local/bin/payment-service /usr/local/bin/payment-service
USER 65532:65532
ENTRYPOINT ["payment-service"]
CMD ["run"]
