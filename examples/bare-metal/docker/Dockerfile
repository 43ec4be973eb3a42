ARG BASE_IMAGE
FROM ${BASE_IMAGE}
# Put your code in this folder.
COPY . /workspace
