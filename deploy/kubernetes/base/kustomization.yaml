# Apply one of the directories beside this one. docs/kubernetes.md explains them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: vmpool
labels:
  - pairs:
      app.kubernetes.io/name: vmpool
    includeSelectors: true
resources:
  - namespace.yaml
  - daemonset.yaml
  - service.yaml
  - networkpolicy.yaml
