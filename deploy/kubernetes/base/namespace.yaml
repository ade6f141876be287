apiVersion: v1
kind: Namespace
metadata:
  name: vmpool
  labels:
    # No lower level allows CAP_SYS_ADMIN or a host path. Whoever may create a pod here is root on the nodes.
    pod-security.kubernetes.io/enforce: privileged
