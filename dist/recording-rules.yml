# Prometheus recording rules: the overcommit ratio to give a scheduler, for each host and for the fleet.
groups:
  - name: overbook-overcommit
    rules:
      # It falls at once and rises after an hour. A host that has stopped answering drops out.
      - record: instance:overbook_safe_overcommit_ratio:min1h
        expr: >-
          min by (job, instance) (min_over_time(overbook_host_safe_overcommit_ratio[1h]))
          and on (job, instance) overbook_host_memory_bytes

      # For a scheduler that takes one figure for all hosts.
      - record: job:overbook_safe_overcommit_ratio:min
        expr: min by (job) (instance:overbook_safe_overcommit_ratio:min1h)

      # What the fleet could carry if each host had its own figure.
      - record: job:overbook_safe_overcommit_ratio:weighted_mean
        expr: >-
          sum by (job) (instance:overbook_safe_overcommit_ratio:min1h * on (job, instance) overbook_host_memory_bytes)
          / sum by (job) (overbook_host_memory_bytes and on (job, instance) instance:overbook_safe_overcommit_ratio:min1h)

      # KubeVirt's memoryOvercommit, where 100 means none.
      - record: job:overbook_safe_overcommit_percent:min
        expr: clamp_min(floor(100 * job:overbook_safe_overcommit_ratio:min), 100)
