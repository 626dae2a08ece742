# docs/deployment.md shows how to install and upgrade the chart.

# This names the Service and every other object. It defaults to the release's name, altered if
# Kubernetes would refuse it. The chart's notes print the result.
name: ""

image:
  # You must set this to where you pushed the image.
  repository: ""
  # The tag defaults to the chart's appVersion, and may end in @sha256:...
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Set a volume or an id. With neither, the pods serve only uploads.
# User 10001 must be able to read the model's files.
model:
  # This volume source, such as {persistentVolumeClaim: {claimName: models}}, is mounted read-only.
  volume: {}
  # This is the checkpoint's folder in that volume, and defaults to its root.
  path: ""
  # Each pod downloads its shard's files from this Hugging Face id. A shard by experts usually
  # needs all of them.
  id: ""
  # This is a commit, tag or branch of that id. Only a commit keeps pods that start at different
  # times alike, and clients refuse pods that differ.
  revision: ""
  # Downloads are kept in this writable volume source. Without one, they are lost with the pod.
  downloads: {}

# There are shards x replicas pods, each with one GPU. Pod i holds shard i mod shards.
shards: 1
# The model is split by layers or by experts.
shardBy: layers
replicas: 1

# Each pod keeps its uploads in a claim of its own, or else refuses them. With --store or --no-store
# in extraArgs, the chart leaves uploads to you.
store:
  # With auto, there are claims if there is no model, or if tokens.weightsKey is set.
  enabled: auto
  # This holds a B200's worth of weights.
  size: 200Gi
  # The default is the cluster's default class.
  storageClassName: ""

# These name an existing Secret, and its keys that hold the token files.
tokens:
  secret: ""
  computeKey: compute
  # Without this key, nobody may upload.
  weightsKey: ""
tls:
  # This existing Secret holds tls.crt and tls.key. All pods share the certificate, which must be
  # for the name that clients use, such as NAME.NAMESPACE.svc.
  secret: ""
  # This existing Secret holds ca.crt. Clients then need a certificate from that CA.
  clientCaSecret: ""
# This admits anyone who can reach a pod, if there are no tokens and no client CA. The HTTP port,
# 8451, is open in either case.
allowUnauthenticated: false
# Tokens need tls.secret, unless this says that something else encrypts, such as a service mesh.
allowPlaintext: false

# Set this if pods' first addresses are IPv6, so that servers listen on [::] instead of 0.0.0.0.
ipv6: false
# A pod is restarted if its download, self-test and loading take longer than this.
startupSeconds: 1800
# An update waits this long after each pod is ready, so that clients can find it. Keep it at or
# above your DNS's TTL. Some versions before Kubernetes 1.34 ignore it when pods start in parallel.
minReadySeconds: 30

# A drain may evict this many pods at once. With one replica, an eviction takes a shard down, which
# maxUnavailable: 0 forbids.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# This needs the Prometheus Operator. It scrapes pods that are loading or crashing too.
serviceMonitor:
  enabled: false
  # Your Prometheus selects ServiceMonitors by these labels.
  labels: {}
  interval: 15s

# Each pod gets one unit of this resource.
gpuResource: nvidia.com/gpu
# With the default flags, requests and the process take up to 10 GiB, and uploads 16 GiB more.
# There is no CPU limit, since throttling would stall requests.
resources:
  requests:
    cpu: 4
    memory: 16Gi
  limits:
    memory: 32Gi

# fsGroup lets the server write to a new volume. It leaves the model's alone, which is read-only.
# Pods also have a read-only root and no service account token.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
affinity: {}
topologySpreadConstraints: []
runtimeClassName: ""
priorityClassName: ""
serviceAccountName: ""
podLabels: {}
podAnnotations: {}

# These flags, such as --quantize, are added to `fp4serve serve`. They may not repeat the chart's,
# except for --device.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
