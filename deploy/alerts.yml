# Example rules for Prometheus. They take it that the scrape job is named vmpool.
groups:
  - name: vmpool
    rules:
      - alert: VmpoolDown
        expr: up{job="vmpool"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer. See `journalctl -u vmpool`.
      - alert: VmpoolRestarting
        expr: changes(process_start_time_seconds{job="vmpool"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The daemon keeps restarting.
      - alert: VmpoolClonesFail
        expr: increase(vmpool_pool_failures_total[10m]) > 5
        labels: {severity: critical}
        annotations:
          summary: Clones of the pool {{ $labels.pool }} fail. See `vmpool status` and `vmpool doctor`.
      - alert: VmpoolPoolRunsDry
        expr: >
          sum without (outcome) (rate(vmpool_claims_total{outcome="miss"}[10m]))
          / sum without (outcome) (rate(vmpool_claims_total[10m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A fifth of the claims on {{ $labels.pool }} wait. Raise min_ready, or add a host.
      - alert: VmpoolClaimsAreSlow
        expr: histogram_quantile(0.95, rate(vmpool_claim_seconds_bucket[10m])) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Claims on {{ $labels.pool }} wait for seconds.
      - alert: VmpoolHostIsFull
        expr: rate(vmpool_call_failures_total{reason=~"host_.*|queue_full|claim_timeout"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Callers are refused, for {{ $labels.reason }}.
      - alert: VmpoolSandboxesAreLost
        expr: increase(vmpool_sandbox_ends_total{reason=~"lost|host_memory|storage|crashed|unresponsive"}[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Sandboxes end with the reason {{ $labels.reason }}.
      - alert: VmpoolDiskIsLow
        expr: vmpool_disk_free_bytes < 2 * 1024 ^ 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The state directory has less than 2 GiB free.
      - alert: VmpoolChangeFailed
        expr: increase(vmpool_reloads_total{outcome="failed"}[1h]) > 0 or vmpool_pool_roll_failed == 1
        labels: {severity: warning}
        annotations:
          summary: A reload or a new runtime or image was refused, and the old one is still in use.
      - alert: VmpoolImageIsOld
        expr: time() - vmpool_pool_image_timestamp_seconds > 30 * 86400
        labels: {severity: info}
        annotations:
          summary: The image of {{ $labels.pool }} is over 30 days old. Run `vmpool setup --refresh`.
      - alert: VmpoolRuleBroken
        expr: increase(vmpool_alerts_total{rule!="denied-destination"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A sandbox broke the rule {{ $labels.rule }}. See `vmpool audit tail`.
      - alert: VmpoolAuditFails
        expr: increase(vmpool_audit_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The audit log or its checkpoint file cannot be written.
      - alert: VmpoolUnobserved
        expr: vmpool_monitor_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The monitor is off, or does not stay up.
      - alert: VmpoolNatsIsAway
        expr: vmpool_nats_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The node cannot use NATS, so revocations and quotas do not spread. See `vmpool status`.
      - alert: VmpoolNodeIsLost
        expr: delta(vmpool_cluster_nodes{state="lost"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Another node does not answer, and its sandboxes are lost. See `vmpool status`.
