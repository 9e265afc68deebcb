# A trial on a one-node cluster such as Kind's, with emulated guests. Load the image with
# `kind load image-archive`, and give the credentials, s3.url and s3.endpoint.
image:
  repository: localhost/kindling
  pullPolicy: Never

config: |
  berths = 0

  [pools]
  base = 1

control:
  resources:
    requests: {cpu: 50m, memory: 64Mi}

node:
  vmm: qemu
  setupArgs: [--store-gib, "16"]
  terminationGracePeriodSeconds: 600
  resources:
    requests: {cpu: 100m, memory: 256Mi}
