apiVersion: v1
kind: Namespace
metadata:
  name: overbook
  labels:
    # No stricter level allows the host's pids.
    pod-security.kubernetes.io/enforce: privileged
