# The same image as `cargo xtask dist` makes, for those who build with Docker.
FROM rust:1.95-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends llvm-22-dev libpolly-22-dev libzstd-dev \
    && rustup component add rust-src \
    && PATH=/usr/lib/llvm-22/bin:$PATH \
       cargo install bpf-linker --version 0.13.0 --locked --no-default-features --features llvm-22
WORKDIR /src
COPY . .
RUN cargo rustc --locked --release --package pinwarden --bin pinwarden -- -C target-feature=+crt-static

FROM scratch
COPY --from=build /src/target/release/pinwarden /usr/local/bin/pinwarden
COPY LICENSE-APACHE LICENSE-MIT /usr/share/licenses/pinwarden/
ENV PATH=/usr/local/bin
ENTRYPOINT ["pinwarden"]
CMD ["run"]
