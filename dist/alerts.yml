# Prometheus alert rules for overbook. They expect its scrape job to be named "overbook".
groups:
  - name: overbook
    rules:
      - alert: OverbookDown
        expr: up{job="overbook"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "overbook on {{ $labels.instance }} does not answer"
          description: "Nothing is being reclaimed. See `journalctl -u overbook`."

      - alert: OverbookShortOfMemory
        expr: overbook_host_short == 1
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} stays short of memory"
          description: "Reclaim has not made enough room. `overbook status` says why. Move or stop a VM."

      - alert: OverbookOverfull
        expr: avg_over_time(overbook_host_overfull[5m]) > 0.5
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} needs a VM moved"
          description: "The memory in use does not fit, and some VM waits for swap. `overbook status` says which, and how much is missing."

      - alert: OverbookSwapNearlyFull
        expr: overbook_host_swap_free_bytes / overbook_host_swap_bytes < 0.15
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Swap on {{ $labels.instance }} is nearly full"
          description: "Reclaim stops when a tenth is left. Add swap."

      - alert: OverbookTargetRefaulting
        expr: rate(overbook_target_refaults_total[5m]) > 2 * overbook_target_refault_budget_per_second
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} keeps reading from swap"
          description: "Give it a floor or a longer cold-after. If the host is short, move a VM."

      - alert: OverbookTargetBlocked
        expr: overbook_target_state{state="blocked"} == 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} cannot be reclaimed"
          description: "`overbook status` gives the cause and the fix. Exclude the VM if this is intended."

      - alert: OverbookConfigRefused
        expr: overbook_config_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "overbook on {{ $labels.instance }} refused its config"
          description: "The old settings are running, and a restart would fail. Run `overbook check-config`."
