apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vmpool
spec:
  template:
    spec:
      nodeSelector: {vmpool/runtime: gvisor}
