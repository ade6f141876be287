apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vmpool
spec:
  template:
    spec:
      nodeSelector: {vmpool/runtime: kvm}
      containers:
        - name: vmpool
          securityContext:
            capabilities:
              add: [SYS_ADMIN, SETUID, SETGID, DAC_OVERRIDE, KILL,
                    CHOWN, FOWNER, MKNOD, NET_ADMIN, NET_BIND_SERVICE, SYS_PTRACE]
          # Only a device plugin can give a device to a container that is not privileged. These are KubeVirt's names.
          resources:
            limits:
              devices.kubevirt.io/kvm: "1"
              devices.kubevirt.io/tun: "1"
