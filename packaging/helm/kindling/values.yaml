image:
  # Required: where you pushed the image from scripts/build-image.
  repository: ""
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Give either an existing Secret or the values below it. The chart never generates a credential.
credentials:
  # A Secret with the keys KINDLING_DATABASE_URL, KINDLING_FLEET_KEY and KINDLING_API_KEY; and
  # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, unless nodes get a role.
  existingSecret: ""
  # postgres://user:password@host:5432/database?sslmode=require
  databaseUrl: ""
  # At least 32 characters. Controls and nodes authenticate each other with it. Never change it
  # or lose it, as nothing stored opens without it.
  fleetKey: ""
  # The admin key.
  apiKey: ""
  s3AccessKeyId: ""
  s3SecretAccessKey: ""

s3:
  # Required: s3://bucket/prefix. The bucket must exist.
  url: ""
  region: us-east-1
  # For a service other than AWS's, such as http://minio.minio:9000.
  endpoint: ""
  # The most that a node keeps of snapshots that are in the bucket (`artifacts.cache_mib`).
  cacheMib: null

# A ConfigMap of PEM certificates to trust beside Debian's, such as the database's CA.
caConfigMap: ""

# Where traces go, by OTLP over HTTP.
otlpEndpoint: ""

# The controls' address as browsers see it, for preview links.
previewUrl: ""

# More of Kindling's configuration, as TOML, for both roles. The chart itself sets `listen`, `vmm`,
# `preview_url`, `[artifacts]` and `[tls]`.
config: ""

service:
  type: ClusterIP
  port: 7070
  annotations: {}

control:
  replicas: 2
  # A Secret of type kubernetes.io/tls. With it, controls speak only HTTPS.
  tlsSecret: ""
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

node:
  # auto, firecracker or qemu.
  vmm: auto
  # A directory on each machine, for the store and the journal. It outlives the pods.
  stateDir: /var/lib/kindling
  # More flags for `kindling setup`, such as [--store-gib, "500"].
  setupArgs: []
  # Take over a state directory that `kindling serve` has used, with all that it holds.
  join: false
  # How long a stopping pod may drain before it is killed with its remaining VMs.
  terminationGracePeriodSeconds: 3600
  # Set no limits: bound the guests with `limits.memory_mib` in `config` instead.
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  # The kubelet's evictions do not wait for a drain, and they spare this class.
  priorityClassName: system-node-critical
  serviceAccountAnnotations: {}
