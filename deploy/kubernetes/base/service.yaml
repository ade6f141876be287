apiVersion: v1
kind: Service
metadata:
  name: vmpool
spec:
  ports:
    - {name: https, port: 7420, targetPort: https, appProtocol: https}
  # Only for MCP clients that keep a session. A claim still goes to whichever node has a clone.
  sessionAffinity: ClientIP
