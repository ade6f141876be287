apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: vmpool
resources:
  - ../base
images:
  - {name: vmpool, newTag: gvisor}
configMapGenerator:
  - name: vmpool
    files: [vmpool.toml]
patches:
  - path: daemonset.yaml
