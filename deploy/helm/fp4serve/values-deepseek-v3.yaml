# These values serve DeepSeek-V3 on one node of eight B200s. Add image.repository, tls.secret, and
# tokens or a client CA. Three shards would fit, but four let two replicas fill the node.
#
# Its 58 layers of 256 routed experts are 368 GB. A shard has 14 or 15 of them: up to 95 GB of a
# GPU's 180. Two shards would need 184 GB each.

model:
  # Every pod mounts this claim, which holds a copy of nvidia/DeepSeek-V3-0324-NVFP4. Helm merges
  # maps, so to use another kind of volume, edit a copy of this file.
  volume:
    persistentVolumeClaim:
      claimName: models
      readOnly: true
  path: DeepSeek-V3-0324-NVFP4

shards: 4
# Split by experts, a request would move five times the bytes.
shardBy: layers
replicas: 2

# Eight pods read 736 GB between them, which an hour allows at 205 MB/s.
startupSeconds: 3600

# NVIDIA's GPU Feature Discovery, which the GPU Operator installs, sets this label.
nodeSelector:
  nvidia.com/gpu.product: NVIDIA-B200

# These pods take no uploads, and loading holds one layer, 6.3 GB.
resources:
  requests:
    cpu: 8
    memory: 16Gi
  limits:
    memory: 16Gi
