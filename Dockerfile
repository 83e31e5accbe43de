# build-image.sh makes the same image without Docker. Keep the two in step.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN ./build-image.sh --rootfs /rootfs

FROM scratch
COPY --from=build /rootfs/ /
ENV PATH=/
USER 65532:65532
ENTRYPOINT ["/writegate"]
