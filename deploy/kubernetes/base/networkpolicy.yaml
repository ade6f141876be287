# A sandbox's traffic leaves from its pod, so this bounds the sandboxes too. Add a rule for what pools `allow`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vmpool
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: vmpool}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {vmpool/client: "true"}
      ports:
        - {port: 7420}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: vmpool}
      ports:
        - {port: 7422}
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: vmpool}
      ports:
        - {port: 7422}
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: nats}
      ports:
        - {port: 4222}
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
