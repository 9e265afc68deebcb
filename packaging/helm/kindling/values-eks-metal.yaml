# EKS, with a node group of one x86-64 metal instance type that has the label kindling=node and the
# taint kindling=node:NoSchedule. This file has been rendered, and never run on EKS.
#
# Also give image.repository, s3.url, s3.region, and the role that may use the bucket:
#   --set 'node.serviceAccountAnnotations.eks\.amazonaws\.com/role-arn=ARN'
credentials:
  existingSecret: kindling-credentials

# Holds the CA bundle of RDS.
caConfigMap: rds-ca

config: |
  log_format = "json"

control:
  replicas: 3
  resources:
    requests: {cpu: "2", memory: 2Gi}

node:
  # With `auto`, a machine with no KVM would emulate its guests. With this, its pod fails.
  vmm: firecracker
  # Mount the instance's NVMe disks here before the kubelet starts, as btrfs if you can.
  stateDir: /mnt/kindling
  resources:
    requests: {cpu: "8", memory: 8Gi}
  nodeSelector:
    kindling: node
  tolerations:
    - {key: kindling, operator: Equal, value: node, effect: NoSchedule}
