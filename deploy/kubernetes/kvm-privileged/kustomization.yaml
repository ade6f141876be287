# For a cluster with no device plugin. The container then has every capability, and every device of its node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kvm
patches:
  - target: {kind: DaemonSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/securityContext/privileged, value: true}
      - {op: remove, path: /spec/template/spec/containers/0/securityContext/capabilities}
      - {op: remove, path: /spec/template/spec/containers/0/resources/limits/devices.kubevirt.io~1kvm}
      - {op: remove, path: /spec/template/spec/containers/0/resources/limits/devices.kubevirt.io~1tun}
