apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vmpool
spec:
  # Two daemons cannot share a state directory, so the old pod must be gone first.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  minReadySeconds: 10
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Taint the nodes so, to keep other work off hosts that run hostile code.
      tolerations:
        - {key: vmpool/runtime, operator: Exists}
      # The 5 s and 240 s of preStop, and time to pause what is left.
      terminationGracePeriodSeconds: 420
      containers:
        - name: vmpool
          image: vmpool
          env:
            - name: VMPOOL_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: https, containerPort: 7420}
            - {name: nodes, containerPort: 7422}
          # Sandboxes count against these, and the daemon takes the memory limit as its host's size.
          resources:
            requests: {cpu: "2", memory: 12Gi}
            limits: {memory: 12Gi}
          # The first start boots each template.
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 450
          # A restart of the container ends its sandboxes, so this is slow to give up.
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                # The wait lets the Service forget this pod.
                command: [sh, -c, "sleep 5; vmpool drain --timeout 240 || vmpool stop"]
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            # The default profiles forbid pivot_root and mount. Each sandbox has a stricter filter of its own.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              # docs/kubernetes.md gives the reason for each.
              add: [SYS_ADMIN, SYS_CHROOT, SETUID, SETGID, SETPCAP, DAC_OVERRIDE, KILL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/vmpool}
            - {name: run, mountPath: /run}
            - {name: config, mountPath: /etc/vmpool, readOnly: true}
      volumes:
        # The node's identity, its paused sandboxes and its audit log must outlast the pod.
        - name: state
          hostPath: {path: /var/lib/vmpool, type: DirectoryOrCreate}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        - name: config
          projected:
            defaultMode: 0400
            sources:
              - configMap: {name: vmpool}
              - secret: {name: vmpool-cluster}
              - secret: {name: vmpool-tls}
